"""The SDE U-Net of Zhang, Barragan-Montero and Lee (preset `paper`), and its extension (`default`). See docs/sde.md."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from monai.networks.layers import Conv, Pool
from torch import nn

from sigmadice.errors import InputError, format_unknown_name_error
from sigmadice.networks.aleatoric import AleatoricHead
from sigmadice.networks.epistemic import NoveltyGain, WeightPosterior
from sigmadice.networks.stochastic import EulerMaruyama
from sigmadice.networks.time_convolution import TimeConvolution
from sigmadice.networks.unet import PRIOR_LOGIT, build_convolution_layers, build_norm_activation
from sigmadice.sampling.diffusion_output import DiffusionOutput

PRESET_FEATURES = {"default": (8, 16, 32, 64, 128), "paper": (64, 128, 256, 512, 1024)}
# By spatial dimensions: a volume's draws cost far more time and memory.
DEFAULT_DRAW_COUNTS = {2: 32, 3: 12}
# The range of `rank` and `draws`.
MIN_COUNT = 2
MAX_COUNT = 256
# Block n, counted from 1 through the encoder and then the decoder, is at the time n * TIME_STEP.
TIME_STEP = 0.5


class SDEUNet(nn.Module):
    """A U-Net that takes one Euler-Maruyama step at each level of its encoder and decoder.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the image's channel count.
        out_channels: the logits' channel count.
        features: the channel count of each level. By default the preset's five.
        strides: the stride along each axis from each level to the next. By default 2. Input sizes must be multiples
            of their product.
        preset: "default" or "paper".
        rank: the number of diffusion maps for each class in the default preset's `AleatoricHead`.
        draws: the number of masks that the `sde` sampler draws from that head in each pass.
        activation: "sigmoid" or "softmax". By default sigmoid for one output channel, and softmax for more.

    Raises:
        InputError: if `preset`, `rank` or `draws` is invalid, or `strides` does not match `features`.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int] | None = None,
        strides: Sequence[Sequence[int]] | None = None,
        preset: str = "default",
        rank: int = 6,
        draws: int | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        if preset not in PRESET_FEATURES:
            raise InputError(format_unknown_name_error("preset", str(preset), PRESET_FEATURES))
        features = features or PRESET_FEATURES[preset]
        level_count = len(features)
        strides = [tuple(stride) for stride in strides or [[2] * spatial_dims] * (level_count - 1)]
        if not strides or len(strides) != level_count - 1:
            raise InputError(
                f"features needs 2 or more entries and strides one fewer, got features {features} and strides {strides}"
            )
        self.draws = DEFAULT_DRAW_COUNTS[spatial_dims] if draws is None else draws
        check_counts(rank=rank, draws=self.draws)
        self.sampling = False

        factory = _LayerFactory(spatial_dims, is_paper=preset == "paper")
        input_channels = [in_channels, *features]
        input_strides = [(1,) * spatial_dims, *strides]
        self.encoder = nn.ModuleList(
            _EncoderBlock(
                factory, input_channels[level], features[level], input_strides[level], TIME_STEP * (level + 1)
            )
            for level in range(level_count)
        )
        self.decoder = nn.ModuleList(
            _DecoderBlock(factory, features[level + 1], features[level], strides[level], TIME_STEP * block_number)
            for block_number, level in enumerate(reversed(range(level_count - 1)), level_count + 1)
        )

        softmax = activation == "softmax" if activation else out_channels > 1
        background_channel_count = 1 if softmax else 0
        # These names are keys of stored weights. The paper preset has `head`, and the default the other two.
        self.head = None
        self.outlines = None
        self.novelty = None
        if factory.is_paper:
            self.head = Conv[Conv.CONV, spatial_dims](features[0], out_channels, 1)
            nn.init.zeros_(self.head.bias)
            nn.init.constant_(self.head.bias[background_channel_count:], -PRIOR_LOGIT)
        else:
            self.outlines = AleatoricHead(features, strides, out_channels - background_channel_count, softmax, rank)
            self.novelty = NoveltyGain(sum(features[:2]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Segment a batch.

        Args:
            x: (batch, in_channels, *spatial).

        Returns:
            In evaluation mode, logits of (batch, out_channels, *spatial) without noise. In training mode and after
            `start_sampling`, the default preset appends the other channels of its `AleatoricHead`. After
            `start_sampling`, the paper preset appends the last block's mean diffusion.
        """
        gain: torch.Tensor | None = None
        diffusion: torch.Tensor | None = None
        if self.novelty is not None:  # noqa: SIM102 (TorchScript drops a branch only on this test alone)
            if self.sampling:
                gain = self.novelty(self._compute_novelty_features(x))
        levels = []
        for encoder_block in self.encoder:
            x = encoder_block(x)
            levels.append(x)
        for index, decoder_block in enumerate(self.decoder):
            level = len(levels) - 2 - index
            x, diffusion = decoder_block(x, levels[level], gain)
            levels[level] = x
        if self.outlines is not None:
            return self.outlines(levels, self.training or self.sampling)
        if self.head is not None:
            x = self.head(x)
        if self.sampling and diffusion is not None:
            x = torch.cat([x, diffusion.mean(1, True)], 1)
        return x

    def _compute_novelty_features(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps of the first two levels, without noise."""
        feature_maps = []
        for level, block in enumerate(self.encoder):
            if level < 2:  # TorchScript cannot break out of a loop over modules.
                x = block.forward_without_noise(x)  # type: ignore[operator]
                feature_maps.append(x)
        return feature_maps

    @torch.no_grad()
    def fit_novelty_detector(self, images: Iterable[torch.Tensor]) -> None:
        """Fit the default preset's `NoveltyGain` after training.

        Args:
            images: batches of training images, each (batch, in_channels, *spatial).
        """
        if self.novelty is None:
            return
        was_training = self.training
        self.eval()
        self.novelty.fit(
            [self.novelty.compute_feature_statistics(self._compute_novelty_features(batch)) for batch in images]
        )
        self.train(was_training)

    def compute_kl_divergence(self) -> torch.Tensor | float:
        """Compute the KL divergence of the random weights' posterior from their prior.

        Returns:
            A scalar in nats, which is 0 without a `WeightPosterior` layer.
        """
        return sum(layer.compute_kl_divergence() for layer in self.modules() if isinstance(layer, WeightPosterior))

    def get_fingerprint_settings(self) -> dict[str, int]:
        """Get the settings that the weights do not determine.

        Returns:
            Their values, under the keys that calibrations store.
        """
        return {"draws": self.draws}

    def start_sampling(self) -> None:
        """Enable the noise in evaluation mode, and the output that `sample_data_draws` takes."""
        for layer in self.modules():
            if isinstance(layer, SDEUNet | EulerMaruyama):
                layer.sampling = True

    def sample_data_draws(self, output: torch.Tensor, rng: np.random.Generator) -> torch.Tensor | DiffusionOutput:
        """Sample the aleatoric distribution of each pass.

        Args:
            output: the result of `forward` after `start_sampling`, (pass, channel, *spatial).
            rng: the source of all random numbers.

        Returns:
            Logits of (pass, draw, class, *spatial). The paper preset has one draw, and adds its diffusion map.
        """
        if self.outlines is None:
            return DiffusionOutput(output[:, None, :-1], output[:, -1])
        return self.outlines.sample_logits(output.float(), self.draws, rng)


def check_counts(**counts: object) -> None:
    """Validate `rank` and `draws`.

    Args:
        counts: the values by name.

    Raises:
        InputError: if one is not an integer from `MIN_COUNT` to `MAX_COUNT`.
    """
    for name, count in counts.items():
        if type(count) is not int or not MIN_COUNT <= count <= MAX_COUNT:
            raise InputError(f"{name} must be an integer from {MIN_COUNT} to {MAX_COUNT}, not {count!r}")


class _LayerFactory:
    """Builds the layers in which the presets differ."""

    def __init__(self, spatial_dims: int, is_paper: bool) -> None:
        self.spatial_dims = spatial_dims
        self.is_paper = is_paper

    def build_time_layers(self, in_channels: int, out_channels: int, time: float) -> list[nn.Module]:
        """Build a `TimeConvolution`, batch norm and ReLU."""
        convolution = TimeConvolution(self.spatial_dims, in_channels, out_channels, time)
        return [convolution, *build_norm_activation(self.spatial_dims, out_channels)]

    def build_entry(self, in_channels: int, out_channels: int, stride: Sequence[int], time: float) -> nn.Module:
        """Build the downsampling at the start of an encoder level."""
        if not self.is_paper:
            return nn.Sequential(*build_convolution_layers(self.spatial_dims, in_channels, out_channels, stride))
        pooling = [] if max(stride) == 1 else [Pool[Pool.MAX, self.spatial_dims](stride)]
        return nn.Sequential(*pooling, *self.build_time_layers(in_channels, out_channels, time))

    def build_step(self, channels: int, time: float) -> EulerMaruyama:
        """Build a level's SDE step, with its drift and diffusion."""
        drift = self.build_time_layers(channels, channels, time)
        if not self.is_paper:
            return EulerMaruyama(nn.Sequential(*drift), WeightPosterior(channels), TIME_STEP, geometric=True)
        diffusion = nn.Sequential(TimeConvolution(self.spatial_dims, channels, channels, time, bias=True), nn.Sigmoid())
        drift += self.build_time_layers(channels, channels, time)
        return EulerMaruyama(nn.Sequential(*drift), diffusion, TIME_STEP)


class _EncoderBlock(nn.Module):
    def __init__(
        self, factory: _LayerFactory, in_channels: int, out_channels: int, stride: Sequence[int], time: float
    ) -> None:
        super().__init__()
        self.entry = factory.build_entry(in_channels, out_channels, stride, time)
        self.step = factory.build_step(out_channels, time)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.step(self.entry(x))[0]

    def forward_without_noise(self, x: torch.Tensor) -> torch.Tensor:
        return self.step.forward_without_noise(self.entry(x))


class _DecoderBlock(nn.Module):
    def __init__(
        self, factory: _LayerFactory, in_channels: int, out_channels: int, stride: Sequence[int], time: float
    ) -> None:
        super().__init__()
        self.upsample = Conv[Conv.CONVTRANS, factory.spatial_dims](in_channels, out_channels, stride, stride)
        self.merge = None
        if factory.is_paper:
            self.merge = nn.Sequential(*factory.build_time_layers(2 * out_channels, out_channels, time))
        self.step = factory.build_step(out_channels, time)

    def forward(
        self, x: torch.Tensor, skip: torch.Tensor, gain: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = self.upsample(x)
        x = x + skip if self.merge is None else self.merge(torch.cat([skip, x], 1))
        return self.step(x, gain)

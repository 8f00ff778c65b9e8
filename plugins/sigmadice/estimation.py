"""`sigmadice.estimate`: uncertainty for tensors in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.scans import Scan
from sigmadice.errors import InputError, format_unknown_name_error
from sigmadice.measures.case import measure_case
from sigmadice.measures.statuses import REVIEW, UNASSESSED
from sigmadice.review.empty_masks import get_empty_mask_reasons
from sigmadice.sampling.calls import Inferer, get_custom_inferer
from sigmadice.sampling.checkpoints import compute_weights_digest
from sigmadice.sampling.decoder import ACTIVATIONS, OutputDecoder
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.prediction import Prediction, compute_mask, sample_draws
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_checks import check_pass_count
from sigmadice.sampling.sampler_selection import create_pass_runner
from sigmadice.sampling.wrappers import CallableNetwork, unwrap_network
from sigmadice.tensors import create_scan_from_tensors, strip_metadata

__all__ = ["Estimate", "Estimator", "estimate"]

MAP_NAMES = ("mean", "variance", "entropy", "mutual_information")
CASE_KEY_HEX_DIGITS = 16


@dataclass(frozen=True)
class Estimate:
    """The uncertainty of a network on a batch of images.

    Attributes:
        mean: The mean probabilities, (batch, channel, *spatial).
        variance: The sample variance of the probabilities, (batch, channel, *spatial).
        entropy: The entropy of `mean` in nats, (batch, 1, *spatial).
        mutual_information: `entropy` minus the mean entropy of a pass, in nats, (batch, 1, *spatial).
        sampler: The name of the sampler that ran.
        predictions: The draws and masks of each image.
    """

    mean: torch.Tensor
    variance: torch.Tensor
    entropy: torch.Tensor
    mutual_information: torch.Tensor
    sampler: str
    predictions: Sequence[Prediction]

    @property
    def maps(self) -> dict[str, torch.Tensor]:
        """`mean`, `variance`, `entropy` and `mutual_information`, by name."""
        return {name: getattr(self, name) for name in MAP_NAMES}

    @cached_property
    def rows(self) -> list[dict]:
        """The rows of results.csv, one per image and class. A missing value is None."""
        rows = [row for prediction in self.predictions for row in measure_case(prediction).results]
        reasons = get_empty_mask_reasons(pd.DataFrame(rows), ())
        flagged_cases = {row["case"] for row, reason in zip(rows, reasons, strict=True) if reason}
        return [
            {
                **row,
                "status": REVIEW if reason else UNASSESSED,
                "case_status": REVIEW if row["case"] in flagged_cases else UNASSESSED,
                "review": bool(reason),
                "reason": reason,
            }
            for row, reason in zip(rows, reasons, strict=True)
        ]


def estimate(
    network: Callable | Sequence[Callable],
    images: torch.Tensor,
    sampler: Sampler | str = "dropout",
    passes: int = 20,
    inferer: Inferer | None = None,
    labels: torch.Tensor | None = None,
    seed: int = 0,
    activation: str | None = None,
    fast: bool = False,
) -> Estimate:
    """Sample a network on a batch of images. The network, the inputs and the global random state are not modified.

    Args:
        network: A module or any callable, or a sequence of them for the sampler `ensemble`.
        images: (batch, channel, *spatial). With a `MetaTensor`'s affine, volumes and distances are in millimetres.
        sampler: `auto`, a sampler's name such as `dropout` or `ensemble+tta`, or a `Sampler`.
        passes: The number of stochastic forward passes, from 2 to 1000.
        inferer: A MONAI inferer, a function of the images and the network, or None to call the network directly.
        labels: Class numbers, (batch, [1,] *spatial), or one channel per output channel.
        seed: The seed of the draws, a non-negative integer.
        activation: `softmax`, `sigmoid` or `none`. The default is the network's final activation; without one,
            `sigmoid` for one channel and `softmax` for more.
        fast: Whether to skip confident windows and stop early, which changes the result slightly.

    Returns:
        The uncertainty maps, and the rows of results.csv.

    Raises:
        InputError: If an argument is invalid, or the sampler does not work on the network.
    """
    return Estimator(sampler, passes, seed, activation, fast)(network, images, inferer, labels)


class Estimator:
    """`estimate` for repeated calls. It reuses its copy of the network until the weights or a layer's settings change.

    Args:
        sampler: `auto`, a sampler's name, or a `Sampler`.
        passes: The number of stochastic forward passes, from 2 to 1000.
        seed: The seed of the draws, a non-negative integer.
        activation: `softmax`, `sigmoid` or `none`. By default it is derived from the network's output.
        fast: Whether to skip confident windows and stop early, which changes the result slightly.

    Raises:
        InputError: If an argument is invalid.
    """

    def __init__(
        self,
        sampler: Sampler | str = "auto",
        passes: int = 20,
        seed: int = 0,
        activation: str | None = None,
        fast: bool = False,
    ) -> None:
        if not isinstance(sampler, Sampler) and sampler != "auto":
            Sampler.from_name(sampler)  # Raises for an unknown name.
        check_pass_count(passes)
        _check_seed(seed)
        if activation is not None and activation not in ACTIVATIONS:
            raise InputError(format_unknown_name_error("activation", str(activation), ACTIVATIONS))
        if not isinstance(fast, bool):
            raise InputError(f"fast must be True or False, not {fast!r}")
        self.sampler = sampler
        self.pass_count = passes
        self.seed = seed
        self.activation = activation
        self.fast = fast
        self._runner: PassRunner | None = None
        self._runner_cache_key: list = []

    @torch.no_grad()
    def __call__(
        self,
        network: Callable | Sequence[Callable],
        images: torch.Tensor,
        inferer: Inferer | Sequence[Inferer | None] | None = None,
        labels: torch.Tensor | None = None,
    ) -> Estimate:
        """Return the estimate for `images`. The arguments are those of `estimate`; `inferer` can be one per image."""
        _check_images(images)
        if labels is not None:
            labels = _reshape_labels(labels, images)
        networks = list(network) if isinstance(network, Sequence | nn.ModuleList) else [network]
        if not networks:
            raise InputError("network is an empty sequence")
        inferers = list(inferer) if isinstance(inferer, Sequence) else [inferer] * len(images)
        device = next(unwrap_network(networks[0]).parameters(), images).device
        inputs = strip_metadata(images).to(device)
        predictions = []
        with torch.random.fork_rng([device] if inputs.is_cuda else []):
            runner = self.prepare_runner(networks, inputs[0], inferers[0])
            for index, image in enumerate(inputs):
                scan = create_scan_from_tensors(str(index), images[index], None if labels is None else labels[index])
                predictions.append(self._predict_case(runner, scan, image, inferers[index]))

        def stack_maps(maps: list[np.ndarray]) -> torch.Tensor:
            return torch.from_numpy(np.stack(maps))[:, None].to(device)

        return Estimate(
            mean=torch.stack([prediction.accumulator.mean for prediction in predictions]),
            variance=torch.stack([prediction.accumulator.compute_variance() for prediction in predictions]),
            entropy=stack_maps([prediction.entropy for prediction in predictions]),
            mutual_information=stack_maps([prediction.mutual_information for prediction in predictions]),
            sampler=runner.sampler.name,
            predictions=predictions,
        )

    def prepare_runner(self, networks: Sequence[Any], image: torch.Tensor, inferer: Inferer | None) -> PassRunner:
        """Prepare `networks` for sampling.

        Args:
            networks: One network, or the members of an ensemble.
            image: An image on the networks' device, (channel, *spatial).
            inferer: The host's inferer, or None.

        Returns:
            The runner of the last call if nothing that it depends on has changed, and otherwise a new one.
        """
        modules = [unwrap_network(network) for network in networks]
        cache_key = [
            *networks,
            compute_weights_digest(modules),
            image.device,
            get_custom_inferer(inferer),
            *map(_get_layer_settings, modules),
        ]
        if self._runner is None or cache_key != self._runner_cache_key:
            self._runner = create_pass_runner(networks, self.sampler, self.pass_count, image, inferer, self.fast)
            self._runner_cache_key = cache_key
        return self._runner

    def _predict_case(self, runner: PassRunner, scan: Scan, image: torch.Tensor, inferer: Inferer | None) -> Prediction:
        create_decoder = partial(
            OutputDecoder.from_channel_count, activation=self.activation, network_activation=runner.network_activation
        )
        accumulator = sample_draws(runner, image, inferer, create_draw_key(self.seed, scan), create_decoder)
        decoder = accumulator.decoder
        grid = Grid.from_image(scan.image)
        deterministic_mask = None
        if scan.label is not None:
            _check_label_classes(scan.label, decoder, len(accumulator.mean), len(grid.shape))
            logits = runner.predict_deterministic(image, inferer).float()
            deterministic_mask = decoder.compute_masks(decoder.compute_probabilities(logits))[0]
        mean_mask = compute_mask(accumulator.mean, decoder, grid, grid)
        sampler = runner.sampler
        return Prediction(scan, accumulator, grid, mean_mask, deterministic_mask, sampler.name, sampler.varies_model)


def create_draw_key(seed: int, scan: Scan) -> tuple[int, int]:
    """Create the key of a case's draws. It does not depend on the case's name or index in the run.

    Args:
        seed: The seed of the run.
        scan: The case.

    Returns:
        (seed, the first 64 bits of the digest of the pixels).

    Raises:
        InputError: If `seed` is not a non-negative integer.
    """
    _check_seed(seed)
    return seed, int(scan.digest[:CASE_KEY_HEX_DIGITS], 16)


def _get_layer_settings(network: nn.Module) -> list[tuple[nn.Module, dict[str, Any]]]:
    """Return each layer with its scalar attributes, such as a dropout rate."""
    settings = []
    for layer in network.modules():
        # `unwrap_network` creates these two anew at each call.
        if not isinstance(layer, CallableNetwork | nn.ModuleList):
            scalars = {name: value for name, value in vars(layer).items() if isinstance(value, int | float | str)}
            scalars.pop("training", None)
            settings.append((layer, scalars))
    return settings


def _check_seed(seed: int) -> None:
    if isinstance(seed, bool) or not isinstance(seed, int) or seed < 0:
        raise InputError(f"seed must be a whole number from 0, not {seed!r}")


def _check_images(images: torch.Tensor) -> None:
    if not isinstance(images, torch.Tensor):
        raise InputError(f"images must be a torch tensor, not {type(images).__name__}")
    if images.ndim not in (4, 5) or not len(images):
        raise InputError(f"images must be (batch, channel, x, y[, z]), not {tuple(images.shape)}")


def _reshape_labels(labels: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """Return `labels` with a channel axis. Raise `InputError` unless the other axes are those of `images`."""
    if labels.ndim == images.ndim - 1:
        labels = labels[:, None]
    if len(labels) != len(images) or labels.shape[2:] != images.shape[2:]:
        raise InputError(f"labels of shape {tuple(labels.shape)} do not fit images of shape {tuple(images.shape)}")
    return labels


def _check_label_classes(label: np.ndarray, decoder: OutputDecoder, channel_count: int, spatial_dims: int) -> None:
    if label.ndim > spatial_dims and len(label) != channel_count:
        raise InputError(f"the label has {len(label)} channels, but the network's output has {channel_count}")
    if label.ndim == spatial_dims and label.max() > decoder.max_label_value:
        raise InputError(f"the label holds class {label.max()}, but the network has {len(decoder.classes)} class(es)")

"""MONAI inferers: for uncertainty, for a planned network's patches, and for training in mixed precision."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer, sliding_window_inference
from torch.nn import functional

from sigmadice.data.plan import Plan
from sigmadice.errors import InputError
from sigmadice.estimation import Estimate, Estimator
from sigmadice.sampling.arguments import bind_arguments
from sigmadice.sampling.calls import BoundInferer
from sigmadice.sampling.optimization.batching import get_max_batch_size
from sigmadice.sampling.sampler import Sampler
from sigmadice.tensors import copy_metadata, strip_metadata

__all__ = ["PatchInferer", "TrainingInferer", "UncertaintyInferer"]

# One window covers an axis that is at most this many patch lengths long.
MAX_SINGLE_WINDOW_RATIO = 1.25


class UncertaintyInferer(Inferer):
    """Estimates uncertainty for hosts that call only an inferer, such as MONAI Deploy and MONAI Label.

    Args:
        inferer: The host's inferer, or None to call the network directly.
        sampler: `auto`, a sampler's name, or a `Sampler`.
        passes: The number of stochastic forward passes.
        seed: The seed of the draws.
        activation: `softmax`, `sigmoid` or `none`. By default it is derived from the network's output.
        maps: Whether a call returns the uncertainty maps beside the host's output.
        fast: Whether to skip confident windows and stop early, which changes the result slightly.

    Attributes:
        last: The `Estimate` of the last call, or None if there was none or it failed.

    Raises:
        InputError: If an argument is invalid.
    """

    def __init__(
        self,
        inferer: Inferer | None = None,
        sampler: Sampler | str = "auto",
        passes: int = 20,
        seed: int = 0,
        activation: str | None = None,
        maps: bool = False,
        fast: bool = False,
    ) -> None:
        super().__init__()
        if inferer is not None and (not callable(inferer) or isinstance(inferer, type)):
            raise InputError(f"inferer must be an inferer instance or a callable, not {inferer!r}")
        if not isinstance(maps, bool):
            raise InputError(f"maps must be True or False, not {maps!r}")
        self.inferer = inferer
        self.estimator = Estimator(sampler, passes, seed, activation, fast)
        self.maps = maps
        self.last: Estimate | None = None

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> Any:
        """Run the host's inferer, and store the estimate in `last`.

        Args:
            inputs: Images, (batch, channel, *spatial).
            network: The host's network. It is not modified.
            args: Extra positional arguments of the network.
            kwargs: Extra keyword arguments of the network.

        Returns:
            The output of `inferer`. With `maps`, a dict of that output as `pred`, and of `Estimate.maps` with the
            metadata of `inputs`.
        """
        self.last = None
        self.last = self.estimator(network, inputs, bind_arguments(self.inferer, network, inputs, args, kwargs))
        output = BoundInferer(self.inferer, args, kwargs)(inputs, network)
        if not self.maps:
            return output
        return {"pred": output, **{name: copy_metadata(values, inputs) for name, values in self.last.maps.items()}}

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"inferer": self.inferer, "maps": self.maps}


class PatchInferer(Inferer):
    """Runs a planned network on images of any size.

    A small image is padded, and a large one is split into sliding windows. A 2D network runs on each slice of a volume.

    Args:
        plan: The network's patch size, strides and number of spatial axes.
        overlap: The overlap of neighbouring windows, as a fraction of their size.
    """

    def __init__(self, plan: Plan, overlap: float = 0.25) -> None:
        super().__init__()
        self.plan = plan
        self.overlap = overlap

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the output of `network` for `inputs`, both (batch, channel, *spatial). Other arguments are unused."""
        images = strip_metadata(inputs)
        if images.ndim - 2 > self.plan.spatial_dims:
            slices = images.movedim(-1, 1).flatten(0, 1)
            return self._infer_windows(slices, network).unflatten(0, (len(images), -1)).movedim(1, -1)
        return self._infer_windows(images, network)

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"plan": self.plan, "overlap": self.overlap}

    def _infer_windows(self, images: torch.Tensor, network: Callable) -> torch.Tensor:
        shape = np.array(images.shape[2:])
        window_size = self._compute_window_size(shape)
        batch_size = get_max_batch_size(images.device, math.prod(window_size.tolist()))
        if (shape > window_size).any() or len(images) > batch_size:
            output = sliding_window_inference(
                images, window_size.tolist(), batch_size, network, self.overlap, "gaussian"
            )
            assert isinstance(output, torch.Tensor)
            return output
        starts = (window_size - shape) // 2
        stops = starts + shape
        # `pad` takes (before, after) for each axis, the last axis first.
        padding = np.stack([starts, window_size - stops], axis=1)[::-1].ravel().tolist()
        output = network(functional.pad(images, padding))
        return output[:, :, *map(slice, starts.tolist(), stops.tolist())]

    def _compute_window_size(self, shape: np.ndarray) -> np.ndarray:
        patch_size = np.array(self.plan.patch_size)
        total_stride = np.prod(self.plan.strides, axis=0)
        padded_shape = np.ceil(shape / total_stride).astype(int) * total_stride
        return np.where(shape > MAX_SINGLE_WINDOW_RATIO * patch_size, patch_size, np.maximum(padded_shape, patch_size))


class TrainingInferer(Inferer):
    """Calls the network on a training batch.

    Args:
        amp: Whether to run in bfloat16 if the device supports it natively. That needs no loss scaling.
    """

    def __init__(self, amp: bool) -> None:
        super().__init__()
        self.amp = amp

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> Any:
        """Return `network(inputs, *args, **kwargs)`."""
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.amp and _supports_bfloat16(inputs.device)):
            return network(inputs, *args, **kwargs)


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))

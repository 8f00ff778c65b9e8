"""Inspection of how an inferer calls its network."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sigmadice.sampling.noise import create_generator

# Called as inferer(images, network, *args, **kwargs), like MONAI's inferers.
Inferer = Callable[..., Any]

# The side lengths that a probe tries, by the number of axes of the windows.
PROBE_SIDES = {4: (32, 64), 5: (16, 32, 64)}
PROBE_WINDOW_COUNT = 2
MIN_RELATIVE_TOLERANCE = 1e-3
ROUNDING_ERROR_FACTOR = 16  # In machine epsilons.
# Two sets of constant channels, of different lengths and with different signs and maxima.
STACKING_TEST_VALUES = ((-3.0, 2.0, -1.0), (4.0, -2.0))
STACKING_TOLERANCE = 0.1
STANDARD_INFERER_MODULES = ("monai.inferers.", "sigmadice.inferers", "sigmadice.nnunet.")


@dataclass(frozen=True)
class NetworkCall:
    """The arguments of one call of a network.

    Attributes:
        windows: The first argument, (window, channel, *spatial).
        args: The other positional arguments.
        kwargs: The keyword arguments.
    """

    windows: torch.Tensor
    args: tuple = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_arguments(self) -> bool:
        """Whether the network receives more than `windows`."""
        return bool(self.args or self.kwargs)

    @property
    def has_spatial_argument(self) -> bool:
        """Whether an extra argument has the spatial size of `windows`."""
        values = (*self.args, *self.kwargs.values())
        return any(getattr(value, "shape", ())[2:] == self.windows.shape[2:] for value in values)

    def apply(self, network: Callable) -> Any:
        """Make this call, on a copy of `windows`.

        Args:
            network: A callable. It may overwrite its input.

        Returns:
            The output of `network`.
        """
        return network(self.windows.clone(), *self.args, **self.kwargs)

    def run_probe(self, run: Callable[["NetworkCall"], Any]) -> tuple["NetworkCall", Any]:
        """Find the smallest call like this one, with standard normal windows, that `run` accepts.

        Args:
            run: Runs the network on a call, and raises if its size is invalid.

        Returns:
            That call, and the result of `run`.
        """
        windows = self.windows
        # Extra arguments can depend on the number and size of the windows.
        if self.has_arguments:
            return self._run_on_noise(run, tuple(windows.shape))
        for side in PROBE_SIDES[windows.ndim]:
            spatial_size = [min(size, side) for size in windows.shape[2:]]
            with contextlib.suppress(Exception):
                return self._run_on_noise(run, (PROBE_WINDOW_COUNT, windows.shape[1], *spatial_size))
        return self._run_on_noise(run, (min(len(windows), PROBE_WINDOW_COUNT), *windows.shape[1:]))

    def _run_on_noise(self, run: Callable, shape: tuple[int, ...]) -> tuple["NetworkCall", Any]:
        call = replace(self, windows=create_noise(shape).to(self.windows))
        return call, run(call)


@dataclass(frozen=True, eq=False)
class BoundInferer:
    """An inferer with the extra arguments that it passes to the network.

    Attributes:
        inferer: The host's inferer, or None to call the network directly.
        args: The extra positional arguments.
        kwargs: The extra keyword arguments.
    """

    inferer: Inferer | None
    args: tuple
    kwargs: Mapping[str, Any]

    def __call__(self, images: torch.Tensor, network: Callable) -> Any:
        """Return the output for `images`, (batch, channel, *spatial)."""
        if self.inferer is None:
            return network(images, *self.args, **self.kwargs)
        return self.inferer(images, network, *self.args, **self.kwargs)


class _CallCaptured(BaseException):
    """Exits the inferer at its first call of the network."""


def create_noise(shape: tuple[int, ...]) -> torch.Tensor:
    """Draw standard normal values that depend only on `shape`.

    Args:
        shape: The shape of the result.

    Returns:
        A float32 tensor on the CPU.
    """
    return torch.from_numpy(create_generator(0).standard_normal(shape, "float32"))


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare two outputs, allowing for rounding.

    Args:
        actual: The output to test.
        expected: The reference. Its dtype and largest magnitude set the tolerance.

    Returns:
        Whether the shapes are equal and the values within the tolerance.
    """
    relative_tolerance = max(MIN_RELATIVE_TOLERANCE, ROUNDING_ERROR_FACTOR * torch.finfo(expected.dtype).eps)
    tolerance = relative_tolerance * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)


def capture_first_call(image: torch.Tensor, inferer: Inferer | None) -> NetworkCall:
    """Find how `inferer` calls its network, without running one.

    Args:
        image: (channel, *spatial).
        inferer: The host's inferer, or None to call the network directly.

    Returns:
        The first call. Without extra arguments, it has only the first window.
    """

    def capture_call(windows: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        raise _CallCaptured(NetworkCall(windows if args or kwargs else windows[:1], args, kwargs))

    try:
        if inferer:
            inferer(image[None], capture_call)
    except _CallCaptured as captured:
        return captured.args[0]
    return NetworkCall(image[None])


def get_custom_inferer(inferer: Inferer | None) -> Inferer | None:
    """Find the inferer that may do more than tile, pad and stitch.

    Args:
        inferer: An inferer, a `BoundInferer`, or None.

    Returns:
        `inferer` without bound arguments, or None if it is a standard one with no callback.
    """
    inferer = inferer.inferer if isinstance(inferer, BoundInferer) else inferer
    is_standard = str(getattr(inferer, "__module__", "")).startswith(STANDARD_INFERER_MODULES)
    has_callback = any(getattr(inferer, name, None) for name in ("process_fn", "postprocessing"))
    return None if is_standard and not has_callback else inferer


def accepts_stacked_passes(image: torch.Tensor, inferer: Inferer) -> bool:
    """Test, with constant outputs, whether several passes can share a call of `inferer`.

    Args:
        image: (channel, *spatial).
        inferer: A custom inferer.

    Returns:
        Whether `inferer` keeps every output channel unchanged, and derives no input from an output.
    """

    def record_inputs(channel_values: tuple[float, ...]) -> list[float]:
        constants = torch.tensor(channel_values, device=image.device).view(1, -1, *[1] * (image.ndim - 1))
        checksums = []

        def return_constants(windows: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            checksums.append(float(windows.sum()))
            channels = constants.view(1, -1, *[1] * (windows.ndim - 2))
            return channels.repeat(len(windows), 1, *windows.shape[2:])

        output = inferer(image[None].clone(), return_constants)
        expected_shape = (1, len(channel_values), *image.shape[1:])
        if output.shape != expected_shape or (output - constants).abs().max() > STACKING_TOLERANCE:
            raise ValueError("the inferer changes the network's output")
        return checksums

    try:
        first_checksums, second_checksums = map(record_inputs, STACKING_TEST_VALUES)
    except Exception:
        return False
    return first_checksums == second_checksums

"""Decoding of a network's output: its activation, its classes, and the conversion of probabilities to masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sigmadice.errors import InputError, format_unknown_name_error
from sigmadice.sampling.components import keep_largest_component

ACTIVATIONS = ("softmax", "sigmoid", "none")
# (the network's final activation, the requested one). A softmax of log-probabilities equals their exponential.
CONFLICTING_ACTIVATIONS = (("sigmoid", "softmax"), ("log_softmax", "sigmoid"), ("log_softmax", "none"))
DEFAULT_THRESHOLD = 0.5
# How far rounding can take a probability beyond [0, 1].
PROBABILITY_TOLERANCE = 1e-4


@dataclass(frozen=True)
class OutputClass:
    """Where one foreground class is in the probabilities, in a mask and in a label.

    A mask is (layer, *spatial). It has one layer of class numbers, or several layers if classes can overlap.

    Attributes:
        name: The class's name in tables and file names.
        channel: The index of its probability channel.
        layer: The index of its layer in a mask.
        values: Its values in that layer.
        label_values: Its values in a label of class numbers.
    """

    name: str
    channel: int
    layer: int
    values: tuple[int, ...]
    label_values: tuple[int, ...]

    def extract_from_masks(self, masks: np.ndarray) -> np.ndarray:
        """Select this class in some masks.

        Args:
            masks: (draw, layer, *spatial).

        Returns:
            Booleans, (draw, *spatial).
        """
        return _match_values(masks[:, self.layer], self.values)

    def extract_from_label(self, label: np.ndarray, spatial_dims: int) -> np.ndarray:
        """Select this class in a label.

        Args:
            label: Class numbers, (*spatial); layers of class numbers, (layer, *spatial), where structures overlap; or
                booleans with the network's channels, (channel, *spatial).
            spatial_dims: The number of spatial axes.

        Returns:
            Booleans, (*spatial).
        """
        if label.ndim == spatial_dims:
            return _match_values(label, self.label_values)
        return label[self.channel] if label.dtype == bool else _match_values(label, self.label_values).any(0)


@dataclass(frozen=True)
class OutputDecoder:
    """Converts a network's output to probabilities and masks.

    Attributes:
        activation: `softmax`, `sigmoid`, or `none` for a network that returns one probability per channel.
        classes: The foreground classes.
        threshold: The probability from which a channel is in the mask. With None, the most probable channel is.
        postprocess: A host's conversion of probabilities, (channel, *spatial), to a mask, (layer, *spatial). It
            replaces `threshold`.
        is_activated: Whether the network has already applied `activation`.
        largest_component_classes: The classes that `filter_components` reduces to their largest component.
    """

    activation: str
    classes: tuple[OutputClass, ...]
    threshold: float | None = None
    postprocess: Callable[[torch.Tensor], torch.Tensor] | None = None
    is_activated: bool = False
    largest_component_classes: tuple[OutputClass, ...] = ()

    @classmethod
    def from_channel_count(
        cls,
        channel_count: int,
        activation: str | None = None,
        threshold: float | None = None,
        names: Sequence[str] = (),
        network_activation: str | None = None,
    ) -> "OutputDecoder":
        """Create the decoder for a number of output channels.

        Args:
            channel_count: The number of output channels.
            activation: One of `ACTIVATIONS`. The default is `network_activation`; without that, `sigmoid` for one
                channel and `softmax` for more.
            threshold: The default is None for a softmax, and otherwise 0.5.
            names: One name per class. With any other number of names, the classes are numbered from 1.
            network_activation: The activation that ends the network. It is not applied again.

        Returns:
            A decoder with one class per channel, except a softmax's channel 0, which is the background.

        Raises:
            InputError: If `activation` is unknown, conflicts with `network_activation`, or is a one-channel softmax.
        """
        if (network_activation, activation) in CONFLICTING_ACTIVATIONS:
            raise InputError(f"activation is '{activation}', but the network ends in a {network_activation}")
        is_activated = network_activation in ("softmax", "sigmoid") and activation != "none"
        if not activation and is_activated:
            activation = network_activation
        if not activation:
            activation = "sigmoid" if channel_count == 1 else "softmax"
        if activation not in ACTIVATIONS:
            raise InputError(format_unknown_name_error("activation", str(activation), ACTIVATIONS))
        has_background = activation == "softmax"
        if has_background and channel_count == 1:
            raise InputError("a softmax over one channel is always 1; use the activation 'sigmoid'")
        if threshold is None and not has_background:
            threshold = DEFAULT_THRESHOLD
        channels = range(1 if has_background else 0, channel_count)
        classes = []
        for number, channel in enumerate(channels, 1):
            name = names[number - 1] if len(names) == len(channels) else str(number)
            if threshold is None:
                classes.append(OutputClass(name, channel, layer=0, values=(channel,), label_values=(number,)))
            else:
                classes.append(OutputClass(name, channel, layer=channel, values=(1,), label_values=(number,)))
        return cls(activation, tuple(classes), threshold, is_activated=is_activated)

    @property
    def allows_overlap(self) -> bool:
        """Whether a voxel can be in two classes."""
        layers = {output_class.layer for output_class in self.classes}
        values = [value for output_class in self.classes for value in output_class.values]
        return len(layers) > 1 or len(set(values)) < len(values)

    def compute_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply the activation, unless the network has applied it.

        Args:
            logits: The network's output, (draw, channel, *spatial).

        Returns:
            Probabilities of the same shape.

        Raises:
            InputError: If no activation is to be applied, and `logits` is not within [0, 1].
        """
        if self.activation != "none" and not self.is_activated:
            return logits.softmax(1) if self.activation == "softmax" else logits.sigmoid()
        if logits.min() < -PROBABILITY_TOLERANCE or logits.max() > 1 + PROBABILITY_TOLERANCE:
            range_text = f"they range from {float(logits.min()):.3g} to {float(logits.max()):.3g}"
            if self.is_activated:
                raise InputError(
                    f"the outputs are not probabilities ({range_text}), but the network's final activation is a "
                    f"{self.activation}; return logits, or probabilities within [0, 1]"
                )
            raise InputError(
                f"the network's outputs are not probabilities ({range_text}); set `activation` to sigmoid or softmax"
            )
        return logits.clamp(0, 1)

    def compute_masks(self, probabilities: torch.Tensor) -> np.ndarray:
        """Apply `postprocess`, `threshold` or an argmax.

        Args:
            probabilities: (draw, channel, *spatial).

        Returns:
            Booleans or small integers, (draw, layer, *spatial).
        """
        if self.postprocess:
            return np.stack([convert_to_integer_array(self.postprocess(draw)) for draw in probabilities])
        if self.threshold is None and probabilities.shape[1] != 2:
            return convert_to_integer_array(probabilities.max(1, keepdim=True).indices)
        # On a CPU, NumPy compares several times as fast as torch.
        uses_numpy = probabilities.is_cpu and probabilities.dtype == torch.float32
        values: Any = probabilities.detach().numpy() if uses_numpy else probabilities
        # The argmax of two channels is one comparison.
        masks = values[:, 1:] > values[:, :1] if self.threshold is None else values >= self.threshold
        return masks if uses_numpy else masks.cpu().numpy()

    def filter_components(self, masks: np.ndarray) -> None:
        """Keep only the largest component of each of `largest_component_classes`, in place.

        Args:
            masks: The result of `compute_masks` for whole images, (draw, layer, *spatial).
        """
        for output_class in self.largest_component_classes:
            keep_largest_component(output_class.extract_from_masks(masks), masks[:, output_class.layer])

    def create_label_map(self, mask: np.ndarray) -> np.ndarray:
        """Merge the layers of a mask. Where they overlap, the later class is kept.

        Args:
            mask: (layer, *spatial).

        Returns:
            Class numbers as in a label, (*spatial).
        """
        if self.allows_overlap and len(mask) == 1:
            return mask[0]
        label_map = np.zeros(mask.shape[1:], np.min_scalar_type(self.max_label_value))
        for output_class in self.classes:
            label_map[output_class.extract_from_masks(mask[None])[0]] = output_class.label_values[0]
        return label_map

    @property
    def max_label_value(self) -> int:
        """The largest value that a class has in a label."""
        return max(max(output_class.label_values) for output_class in self.classes)


def convert_to_integer_array(mask: torch.Tensor) -> np.ndarray:
    """Convert a mask to a small integer array.

    Args:
        mask: Class numbers or booleans. It may be a `MetaTensor`.

    Returns:
        uint8 if the values fit, and otherwise int16.
    """
    mask = torch.Tensor.as_subclass(mask, torch.Tensor)
    dtype = torch.uint8 if int(mask.max()) <= torch.iinfo(torch.uint8).max else torch.int16
    return mask.to(dtype).cpu().numpy()


def _match_values(array: np.ndarray, values: tuple[int, ...]) -> np.ndarray:
    """Return `np.isin(array, values)`, faster for few values."""
    if array.dtype == bool:
        array = array.view(np.uint8)  # NumPy would widen booleans to 64 bits.
    matches = array == values[0]
    for value in values[1:]:
        matches |= array == value
    return matches

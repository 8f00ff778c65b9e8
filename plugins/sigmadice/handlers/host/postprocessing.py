"""Analysis of a host's postprocessing, so that each pass gets the same discrete steps as the host's own mask."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.sampling.calls import Inferer
from sigmadice.sampling.decoder import OutputClass, OutputDecoder, convert_to_integer_array
from sigmadice.sampling.optimization.torch_internals import tree_leaves, tree_map_only
from sigmadice.sampling.outputs import select_logits
from sigmadice.tensors import strip_metadata
from sigmadice.transforms.components import KeepLargestComponentd

PREDICTION_KEY = "pred"
WRITER_NAME = re.compile("save|writ|export|dump", re.IGNORECASE)
CONTINUOUS_TRANSFORMS = (
    transforms.Activationsd,
    transforms.Invertd,
    transforms.EnsureTyped,
    transforms.ToTensord,
    transforms.ToDeviced,
    transforms.FromMetaTensord,
    transforms.ToNumpyd,
)
# The sides, in voxels, of the blocks that probe the discrete steps. The second survives the removal of small objects.
PROBE_SIDES = (12, 60)
PROBE_EPSILON = 1e-4
BINARY_IMAGE_FOREGROUND = 255

Postprocess = Callable[[torch.Tensor], torch.Tensor]


class HostPostprocessing:
    """The steps of a host's postprocessing that act on the prediction.

    A *discrete* step is one that may turn scores into a mask or change a mask. Any but `AsDiscreted` is *custom*: its
    effect is unknown, so it is run on every pass. A final `KeepLargestComponentd` is applied by the decoder instead,
    which is faster.

    Args:
        transform: the postprocessing, or None.
        activation: the `activation` setting, which overrides the one that `transform` implies.

    Attributes:
        has_inversion: whether an `Invertd` brings the prediction back onto the file's grid.
        is_activated: whether an `Activationsd` converts the network's output to probabilities.

    Raises:
        InputError: if `transform` applies an activation other than one softmax, sigmoid or exp.
    """

    def __init__(self, transform: Callable | None, activation: str | None = None) -> None:
        if isinstance(transform, transforms.Compose):
            steps = transform.flatten().transforms
        else:
            steps = [transform] if transform else []
        self._steps: list[Any] = [step for step in steps if PREDICTION_KEY in getattr(step, "keys", [PREDICTION_KEY])]
        self._discrete_steps = list(filter(_is_discrete_step, self._steps))
        self._largest_component_channels: Sequence[int] = ()
        match self._discrete_steps:
            case [*_, transforms.AsDiscreted(), KeepLargestComponentd() as component_step]:
                self._largest_component_channels = component_step.transform.channels
                self._discrete_steps.pop()
        self.has_inversion = any(isinstance(step, transforms.Invertd) for step in self._steps)
        self._threshold = self._get_setting(transforms.AsDiscreted, "threshold")
        self._has_argmax = bool(self._get_setting(transforms.AsDiscreted, "argmax"))
        self._has_exp = self._get_setting(transforms.Activationsd, "other") is torch.exp
        self._host_activation = self._find_host_activation()
        self.is_activated = self._host_activation is not None
        self._output_index: int | None = None
        self._activation = activation or self._host_activation
        self._is_threshold_on_logits = False
        if not self.is_activated and self._threshold is not None and not self._has_argmax:
            # A threshold with no activation before it applies to logits, unless it lies strictly between 0 and 1.
            self._activation = activation or ("none" if 0 < self._threshold < 1 else "sigmoid")
            self._is_threshold_on_logits = self._activation != "none"

    @property
    def is_discrete(self) -> bool:
        """Whether the postprocessing ends in a mask, and not in scores."""
        return self._has_argmax or self._threshold is not None or self._has_custom_steps

    @property
    def _has_custom_steps(self) -> bool:
        return any(not isinstance(step, transforms.AsDiscreted) for step in self._discrete_steps)

    def _get_setting(self, step_type: type[transforms.MapTransform], name: str) -> Any:
        """Return the first value, other than None and False, that a step of `step_type` has for the prediction."""
        for step in self._steps:
            if isinstance(step, step_type):
                value = getattr(step, name)[step.keys.index(PREDICTION_KEY)]
                if value is not None and value is not False:
                    return value
        return None

    def _find_host_activation(self) -> str | None:
        names = [name for name in ("softmax", "sigmoid") if self._get_setting(transforms.Activationsd, name)]
        if self._has_exp:
            names.append("softmax")  # Of a network that ends in a log-softmax.
        has_other_function = self._get_setting(transforms.Activationsd, "other") and not self._has_exp
        if has_other_function or len(names) > 1:
            raise InputError("the postprocessing applies an activation other than one softmax or sigmoid")
        return names[0] if names else None

    def select_output(self, output: Any) -> torch.Tensor:
        """Select the class scores in the inferer's output for a batch.

        Args:
            output: a tensor, or a tuple, list or dict of them. If the first step selects one of its tensors, that
                tensor is returned, and the step is not repeated for each pass.

        Returns:
            The scores, (batch, channel, *spatial).

        Raises:
            InputError: if the choice is ambiguous, or the first step does more than select.
        """
        if isinstance(output, torch.Tensor):
            return output
        if self._output_index is None and self._starts_with_custom_step():
            self._output_index = _find_selected_index(self._discrete_steps.pop(0), output)
        return select_logits(output) if self._output_index is None else tree_leaves(output)[self._output_index]

    def _starts_with_custom_step(self) -> bool:
        if not self._discrete_steps or self._discrete_steps[0] is not self._steps[0]:
            return False
        return not isinstance(self._steps[0], transforms.AsDiscreted)

    def wrap_inferer(self, inferer: Inferer) -> Inferer:
        """Add the host's selection of an output to an inferer.

        Args:
            inferer: the evaluator's inferer.

        Returns:
            `inferer` itself, unless `select_output` has found a step that selects an output.
        """
        if self._output_index is None:
            return inferer
        return lambda images, network, *args, **kwargs: self.select_output(inferer(images, network, *args, **kwargs))

    def create_decoder(
        self,
        channel_count: int,
        affine: np.ndarray,
        spatial_dims: int,
        channel_names: Sequence[str],
        labels: Mapping[str, Any],
        network_activation: str | None = None,
    ) -> OutputDecoder:
        """Create the decoder that turns a pass into a mask as the host's postprocessing would.

        Args:
            channel_count: the number of the network's output channels.
            affine: the affine of the network's input, which custom steps may read.
            spatial_dims: the number of spatial axes.
            channel_names: a name for each channel, if the host has names.
            labels: each class's value or values in a label, by name. Its names override `channel_names`.
            network_activation: the activation that ends the network, as `detect_activation` returns it.

        Returns:
            The decoder, with every class that the host delivers.

        Raises:
            InputError: if the activations contradict each other, or the discrete steps cannot be repeated on a pass.
        """
        self._check_activation(network_activation)
        decoder = self._create_plain_decoder(channel_count, network_activation)
        classes = decoder.classes
        class_names = list(labels or channel_names)[-len(classes) :]  # Without the background.
        if len(set(class_names)) == len(classes):
            classes = tuple(
                replace(output_class, name=name) for output_class, name in zip(classes, class_names, strict=True)
            )
            decoder = replace(decoder, classes=classes)
        if self._has_custom_steps or self._get_setting(transforms.AsDiscreted, "to_onehot"):
            postprocess = self._create_postprocess(affine, spatial_dims)
            classes = self._probe_classes(decoder, postprocess, channel_count, spatial_dims, labels)
            decoder = replace(decoder, classes=classes, postprocess=postprocess)
        label_values = {name: tuple(np.atleast_1d(value).tolist()) for name, value in labels.items()}
        classes = tuple(
            replace(output_class, label_values=label_values.get(output_class.name, output_class.label_values))
            for output_class in classes
        )
        largest_component_classes = tuple(
            output_class for output_class in classes if output_class.channel in self._largest_component_channels
        )
        return replace(decoder, classes=classes, largest_component_classes=largest_component_classes)

    def _check_activation(self, network_activation: str | None) -> None:
        if self._has_exp and network_activation != "log_softmax":
            raise InputError("the postprocessing applies exp, but the network does not end in a log-softmax")
        # A second activation keeps the order of the channels, and so an argmax.
        keeps_order = self._has_argmax or (
            self._host_activation == network_activation == "softmax" and self._threshold is None
        )
        if self.is_activated and network_activation in ("softmax", "sigmoid") and not keeps_order:
            raise InputError(
                f"the network ends in a {network_activation}, and the postprocessing applies a second activation, "
                f"{self._host_activation}, to those probabilities; remove its Activationsd"
            )

    def _create_plain_decoder(self, channel_count: int, network_activation: str | None) -> OutputDecoder:
        """Return the decoder of the activation and the threshold or argmax alone."""
        activation = self._activation
        if network_activation in ("softmax", "sigmoid"):
            self._is_threshold_on_logits = False
            if self.is_activated:
                activation = network_activation
        threshold = None if self._has_argmax else self._threshold
        if self._is_threshold_on_logits:
            threshold = float(torch.tensor(float(self._threshold)).sigmoid())
        decoder = OutputDecoder.from_channel_count(
            channel_count, activation, threshold, network_activation=network_activation
        )
        if self._has_argmax and decoder.activation != "softmax":
            argmax_decoder = OutputDecoder.from_channel_count(channel_count, "softmax")
            return replace(argmax_decoder, activation=decoder.activation, is_activated=decoder.is_activated)
        return decoder

    def _create_postprocess(self, affine: np.ndarray, spatial_dims: int) -> Postprocess:
        """Return the discrete steps as a function of probabilities (channel, *spatial), giving (layer, *spatial)."""
        steps = [copy.copy(step) for step in self._discrete_steps]
        for step in steps:
            step.allow_missing_keys = True

        def postprocess(probabilities: torch.Tensor) -> torch.Tensor:
            scores = probabilities.logit() if self._is_threshold_on_logits else probabilities.clone()
            data = {PREDICTION_KEY: MetaTensor(scores, torch.tensor(affine))}
            try:
                for step in steps:
                    data = step(data)
            except Exception as error:
                raise InputError(
                    f"its postprocessing step {type(step).__name__} cannot run on one pass: {error!r}"
                ) from None
            mask = strip_metadata(torch.as_tensor(data[PREDICTION_KEY]))
            if mask.shape[-spatial_dims:] != probabilities.shape[1:]:
                raise InputError("its postprocessing changes the size of the mask other than by Invertd")
            return mask.reshape(-1, *probabilities.shape[1:])

        return postprocess

    def _probe_classes(
        self,
        decoder: OutputDecoder,
        postprocess: Postprocess,
        channel_count: int,
        spatial_dims: int,
        labels: Mapping[str, Any],
    ) -> tuple[OutputClass, ...]:
        """Find the layer and value that `postprocess` gives each class, and drop the classes that it erases."""
        channels_overlap = decoder.activation != "softmax" and channel_count > 1 and not self._has_argmax
        classes = []
        for output_class in decoder.classes:
            layer_values = _probe_channel(postprocess, output_class.channel, channel_count, spatial_dims)
            if not layer_values.any():
                continue
            value = int(layer_values.max())
            probed_class = replace(output_class, layer=int(layer_values.argmax()), values=(value,))
            is_label_map = len(layer_values) == 1
            if is_label_map and value != BINARY_IMAGE_FOREGROUND:
                probed_class = replace(probed_class, label_values=(value,))
            if is_label_map and channels_overlap:
                # Merged into one label map, a channel's own value need not cover the region that it is named for.
                if region_values := labels.get(output_class.name):
                    probed_class = replace(probed_class, values=tuple(region_values))
                else:
                    probed_class = replace(probed_class, name=f"label {value}")
            classes.append(probed_class)
        encodings = {(output_class.layer, output_class.values) for output_class in classes}
        if not classes or len(encodings) < len(classes):
            raise InputError("its postprocessing does not give each class a value or a channel of its own")
        return tuple(classes)


def _is_discrete_step(step: Any) -> bool:
    is_writer = WRITER_NAME.search(type(step).__name__) or hasattr(step, "output_dir")
    return not (is_writer or isinstance(step, CONTINUOUS_TRANSFORMS))


def _find_selected_index(step: Callable, output: Any) -> int:
    """Return the index, among the leaves of `output`, of the tensor that `step` selects for one image."""
    item = tree_map_only(torch.Tensor, lambda tensor: strip_metadata(tensor)[0] if tensor.ndim else tensor, output)
    selected = step({PREDICTION_KEY: tree_map_only(torch.Tensor, torch.clone, item)})[PREDICTION_KEY]
    if isinstance(selected, torch.Tensor):
        for index, leaf in enumerate(tree_leaves(item)):
            if isinstance(leaf, torch.Tensor) and torch.equal(leaf, strip_metadata(selected)):
                return index
    raise InputError(
        f"the network has several outputs, so the first postprocessing step ({type(step).__name__}) must pick one"
    )


def _probe_channel(postprocess: Postprocess, channel: int, channel_count: int, spatial_dims: int) -> np.ndarray:
    """Return the maximum of each layer of the mask for a block in which only `channel` has a high probability."""
    for side in PROBE_SIDES:
        probabilities = torch.full((channel_count, *[side] * spatial_dims), PROBE_EPSILON / channel_count)
        probabilities[channel] = 1 - PROBE_EPSILON
        mask = postprocess(probabilities)
        if mask.is_floating_point() and (mask != mask.round()).any():
            raise InputError("its postprocessing does not end in a mask")
        layer_values = convert_to_integer_array(mask).reshape(-1, side**spatial_dims).max(axis=1)
        if layer_values.any():
            break
    return layer_values


def select_classes(decoder: OutputDecoder, class_names: Sequence[str]) -> OutputDecoder:
    """Restrict a decoder to some of its classes.

    Args:
        decoder: the decoder.
        class_names: the names, in any letter case, or the label values of the classes. If empty, all are kept.

    Returns:
        A decoder with those classes, in that order.

    Raises:
        InputError: if a name is unknown.
    """
    class_by_name = {output_class.name.casefold(): output_class for output_class in decoder.classes}
    class_by_key = {str(output_class.label_values[0]): output_class for output_class in decoder.classes} | class_by_name
    unknown_names = [name for name in class_names if name.casefold() not in class_by_key]
    raise_problems([format_unknown_name_error("class", name, class_by_name) for name in unknown_names])
    selected_classes = tuple(dict.fromkeys(class_by_key[name.casefold()] for name in class_names))
    return replace(decoder, classes=selected_classes or decoder.classes)

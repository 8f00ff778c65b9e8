"""Dropout that is not a replaceable layer: `functional.dropout`, attention's `dropout_p`, and TorchScript's.

These calls are intercepted in torch's dispatcher. It sees them, with `train=False` too, only in inference mode.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from sigmadice.errors import InputError
from sigmadice.sampling.calls import NetworkCall, is_close
from sigmadice.sampling.copying import EagerWrapper, copy_network
from sigmadice.sampling.dropout import DROP_PATH_CLASS_NAME, create_keyed_dropout
from sigmadice.sampling.noise import CHANNELWISE, ELEMENTWISE, KeyedDropout, NoiseLayer
from sigmadice.sampling.optimization.torch_internals import OperatorInterceptor, has_hooks, tree_leaves, tree_map_only
from sigmadice.sampling.wrappers import CallableNetwork

# Operator name: the `shared_axis_count` and `is_alpha` arguments of `KeyedDropout`.
DROPOUT_OPERATORS = {
    "dropout": (ELEMENTWISE, False),
    "feature_dropout": (CHANNELWISE, False),
    "alpha_dropout": (ELEMENTWISE, True),
    "feature_alpha_dropout": (CHANNELWISE, True),
}
ATTENTION_OPERATOR = "scaled_dot_product_attention"
ATTENTION_RATE_INDEX = 4
LAYER_ONLY_PACKAGES = ("torch.nn.", "monai.", "sigmadice.")


class DropoutCall(NamedTuple):
    """One call of a dropout function.

    Attributes:
        rate: The probability of dropping, above 0.
        is_active: The call's `train` argument.
    """

    rate: float
    is_active: bool


@dataclass(frozen=True)
class DropoutPlan:
    """How to run a network's dropout calls as they ran in training.

    Attributes:
        has_calls: Whether any call ran in training and is reachable.
        is_always_active: Whether any call is active in evaluation mode.
        training_classes: Names of the classes that make their calls only while their `training` flag is set.
        skipped_indices: Among the calls with `train=False`, the indices of those that are inactive in training too.
    """

    has_calls: bool = False
    is_always_active: bool = False
    training_classes: frozenset[str] = frozenset()
    skipped_indices: frozenset[int] = frozenset()


class DropoutInterceptor(NoiseLayer):
    """Runs a network with its dropout calls keyed, or all disabled.

    Args:
        network: A copy of the host's network.
        is_enabled: Whether the calls apply keyed dropout. If not, they return their input.
        skipped_indices: As in `DropoutPlan`.

    Attributes:
        calls: The dropout calls of the last forward pass.
    """

    def __init__(self, network: nn.Module, is_enabled: bool, skipped_indices: frozenset[int] = frozenset()) -> None:
        super().__init__()
        self.network = network
        self.is_enabled = is_enabled
        self.skipped_indices = skipped_indices
        self.calls: list[DropoutCall] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run `network`, and record its dropout calls in `calls`.

        Args:
            args: The positional arguments of the wrapped object.
            kwargs: The keyword arguments of the wrapped object.

        Returns:
            A copy of its output.
        """
        self.calls = []
        # The optimizing executor would fuse the dropout operators, or remove them.
        with torch.inference_mode(), torch.jit.optimized_execution(False), OperatorInterceptor(self._handle_operator):
            output = self.network(*args, **kwargs)
        # Inference tensors cannot be modified outside inference mode.
        return tree_map_only(torch.Tensor, torch.clone, output)

    def _handle_operator(self, name: str, operator: Callable, args: tuple, kwargs: dict) -> Any:
        if name.removesuffix("_") in DROPOUT_OPERATORS and args[1] > 0:
            return self._apply_dropout(name, *args)
        if name == ATTENTION_OPERATOR and len(args) > ATTENTION_RATE_INDEX and args[ATTENTION_RATE_INDEX] > 0:
            self.calls.append(DropoutCall(args[ATTENTION_RATE_INDEX], True))
            if not self.is_enabled:
                return operator(*args[:ATTENTION_RATE_INDEX], 0.0, *args[ATTENTION_RATE_INDEX + 1 :], **kwargs)
            with self.seed_global_generator(args[0].device):
                return operator(*args, **kwargs)
        if self.is_enabled and name.startswith("bernoulli"):
            with self.seed_global_generator(args[0].device):
                return operator(*args, **kwargs)
        return operator(*args, **kwargs)

    def _apply_dropout(self, name: str, features: torch.Tensor, rate: float, is_active: bool) -> torch.Tensor:
        inactive_index = len([call for call in self.calls if not call.is_active])
        is_skipped = not is_active and inactive_index in self.skipped_indices
        self.calls.append(DropoutCall(rate, is_active))
        if is_skipped or not self.is_enabled:
            return features
        # The draw context counts the calls of each layer index, so every call draws a different mask.
        dropout = KeyedDropout(rate, *DROPOUT_OPERATORS[name.removesuffix("_")])
        dropout.connect_context(self.draw_context, self.layer_index)
        return features.copy_(dropout(features)) if name.endswith("_") else dropout(features)


def may_call_dropout(network: nn.Module) -> bool:
    """Inspect the classes and hooks of `network`, without running it.

    Args:
        network: A module.

    Returns:
        Whether it has code that can call dropout other than through a layer.
    """
    return any(
        isinstance(layer, CallableNetwork)
        or not type(layer).__module__.startswith(LAYER_ONLY_PACKAGES)
        # These two are MONAI's only uses of functional dropout.
        or type(layer).__name__ == "Pseudo3DLayer"
        or bool(vars(layer).get("use_flash_attention"))
        or has_hooks(layer)
        for layer in network.modules()
    )


def plan_dropout_calls(network: nn.Module, example: NetworkCall, is_sampled: bool) -> DropoutPlan:
    """Compare the dropout calls of a copy of `network` in training mode and in evaluation mode.

    Args:
        network: An unwrapped network. It is not modified.
        example: A call that the network accepts.
        is_sampled: Whether dropout is a source of randomness. If not, only `is_always_active` is determined.

    Returns:
        How to run the calls as they ran in training.

    Raises:
        InputError: If a class calls dropout only in training mode, and that mode also changes its output.
    """
    if not may_call_dropout(network):
        return DropoutPlan()
    recorder = DropoutInterceptor(copy_network(network), is_enabled=False)
    class_names = _disable_dropout_layers(recorder.network)
    probe, expected = example.run_probe(lambda call: call.apply(recorder))
    calls = recorder.calls
    is_always_active = any(call.is_active for call in calls)
    if not is_sampled:
        return DropoutPlan(is_always_active=is_always_active)

    def run_in_training_mode(names: set[str]) -> tuple[list[DropoutCall], bool]:
        """Return the calls, and whether the output equals that of evaluation mode."""
        with _set_training_temporarily(recorder.network, names), contextlib.suppress(Exception):
            output = probe.apply(recorder)
            return recorder.calls, _is_first_output_equal(output, expected)
        return recorder.calls, False  # Training mode can require targets, after the calls that it has made.

    trained_calls, _ = run_in_training_mode(set(class_names))
    training_classes: set[str] = set()
    for name in class_names:
        if len(calls) >= len(trained_calls):
            break
        candidate_calls, is_unchanged = run_in_training_mode(training_classes | {name})
        if len(candidate_calls) > len(calls):
            if not is_unchanged:
                raise InputError(
                    f"{name} calls functional dropout only in training mode, which also changes its output; "
                    "use an nn.Dropout layer there, or the sampler 'tta'"
                )
            training_classes.add(name)
            calls = candidate_calls
    skipped_indices = _find_skipped_indices(network, calls, trained_calls)
    # Stochastic depth calls no dropout operator, and TorchScript's layers cannot be replaced.
    has_drop_path = any(getattr(layer, "original_name", "") == DROP_PATH_CLASS_NAME for layer in network.modules())
    if has_drop_path:
        training_classes.add(DROP_PATH_CLASS_NAME)
    return DropoutPlan(
        has_calls=len(calls) > len(skipped_indices) or has_drop_path,
        is_always_active=is_always_active,
        training_classes=frozenset(training_classes),
        skipped_indices=skipped_indices,
    )


def _find_skipped_indices(
    network: nn.Module, calls: list[DropoutCall], trained_calls: list[DropoutCall]
) -> frozenset[int]:
    """Return the indices, among the inactive `calls`, of those that are inactive in training mode too."""
    trained_rates = {call.rate for call in trained_calls if call.is_active}
    if not trained_rates and any(
        isinstance(layer, torch.jit.ScriptModule | fx.GraphModule) for layer in network.modules()
    ):
        was_trained = [True] * len(calls)  # Tracing stores `train=False` as a constant.
    elif len(calls) == len(trained_calls):
        was_trained = [call.is_active for call in trained_calls]
    else:
        was_trained = [call.rate in trained_rates for call in calls]
    inactive_calls = [is_trained for call, is_trained in zip(calls, was_trained, strict=True) if not call.is_active]
    return frozenset(index for index, is_trained in enumerate(inactive_calls) if not is_trained)


def set_training_flags(network: nn.Module, class_names: frozenset[str] | set[str], is_training: bool = True) -> None:
    """Set `training` on some modules of `network`, and not on their children.

    Args:
        network: A module.
        class_names: The class names of the modules to change.
        is_training: The new value.
    """
    for layer in network.modules():
        if _get_class_name(layer) in class_names:
            layer.training = is_training


@contextlib.contextmanager
def _set_training_temporarily(network: nn.Module, class_names: set[str]) -> Iterator[None]:
    set_training_flags(network, class_names)
    try:
        yield
    finally:
        set_training_flags(network, class_names, False)


def _get_class_name(layer: nn.Module) -> str:
    return layer.original_name if isinstance(layer, torch.jit.ScriptModule) else type(layer).__name__


def _disable_dropout_layers(network: nn.Module) -> list[str]:
    """Disable the layers that `enable_dropout` replaces. Return the other classes' names, except normalizations."""
    class_names = []
    for layer in network.modules():
        name = _get_class_name(layer)
        if create_keyed_dropout(layer) is None:
            if not isinstance(layer, EagerWrapper | NoiseLayer) and "Norm" not in name and name != DROP_PATH_CLASS_NAME:
                class_names.append(name)
        elif isinstance(layer, nn.MultiheadAttention):
            layer.dropout = 0.0
        else:
            layer.forward = lambda features: features
    return list(dict.fromkeys(class_names))


def _is_first_output_equal(output: Any, expected: Any) -> bool:
    """Return whether the first tensors of both outputs are equal up to rounding."""
    return is_close(_get_first_tensor(output), _get_first_tensor(expected))


def _get_first_tensor(output: Any) -> torch.Tensor:
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))

"""Every private torch API that sampling depends on. None has a public equivalent in torch 2.11 to 2.15.

tests/sampling/test_torch_internals.py pins the behaviour of each. If a oneDNN operator is missing or changes,
`FastForward` logs the error and uses a slower path.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# `torch.compile` wraps a module in a class of this name. Importing it would import torch._dynamo, which takes seconds.
COMPILED_WRAPPER_CLASS_NAME = "OptimizedModule"
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
COMPILED_SOURCE_ATTRIBUTE = "_torchdynamo_orig_callable"
HOOK_ATTRIBUTES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


class OperatorInterceptor(TorchDispatchMode):
    """A context manager that intercepts every torch operator. Unlike `TorchFunctionMode`, it sees TorchScript's too.

    Args:
        handle_operator: Called with (name, operator, args, kwargs) instead of the operator. It returns the result.
    """

    def __init__(self, handle_operator: Callable[[str, Callable, tuple, dict], Any]) -> None:
        super().__init__()
        self.handle_operator = handle_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo.

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.handle_operator(operator.overloadpacket.__name__, operator, args, kwargs or {})


def has_hooks(module: nn.Module) -> bool:
    """Inspect the hooks of `module`, and not those of its children.

    Args:
        module: A module.

    Returns:
        Whether it has a forward hook or a forward pre-hook.
    """
    return bool(module._forward_hooks or module._forward_pre_hooks)


def get_children(module: nn.Module) -> dict[str, nn.Module]:
    """List the children of `module`.

    Args:
        module: A module.

    Returns:
        The children by name. Unlike in `named_children`, a shared child appears under each of its names.
    """
    # `vars` does not call `__getattr__`, so this also works in that method, and before `__init__`.
    return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}


def set_child(module: nn.Module, name: str, child: nn.Module) -> None:
    """Replace a child. Unlike `setattr`, this runs no registration hook and no override of a subclass.

    Args:
        module: The parent.
        name: The child's name.
        child: The new child.
    """
    module._modules[name] = child


def copy_module_shallowly(module: nn.Module) -> nn.Module:
    """Copy `module` without its children and parameters.

    Args:
        module: A module.

    Returns:
        A module that shares them, and in which they can be replaced.
    """
    module_copy = copy.copy(module)
    module_copy._parameters = dict(module._parameters)
    module_copy._modules = dict(module._modules)
    return module_copy


def get_script_constants(module: torch.jit.ScriptModule) -> list[torch.Tensor]:
    """Read the constants of a graph, where `torch.jit.freeze` stores the weights.

    Args:
        module: A TorchScript module with a `forward` method.

    Returns:
        The constant tensors, in the graph's order.
    """
    graph: Any = module.graph
    values = [node.output() for node in graph.findAllNodes("prim::Constant")]
    return [value.toIValue().detach().to_dense() for value in values if value.type().kind() == "TensorType"]


# The oneDNN operators take channels-last float32 tensors on a CPU.


def pack_convolution_weight(weight: torch.Tensor, geometry: Sequence, input_shape: Sequence[int]) -> torch.Tensor:
    """Pack a convolution's weight for one input shape.

    Args:
        weight: The layer's weight.
        geometry: (padding, stride, dilation, groups).
        input_shape: (batch, channel, *spatial).

    Returns:
        The weight in oneDNN's blocked layout.
    """
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(input_shape))


def pack_transposed_weight(weight: torch.Tensor, geometry: Sequence, input_shape: Sequence[int]) -> torch.Tensor:
    """Pack a transposed convolution's weight for one input shape.

    Args:
        weight: The layer's weight.
        geometry: (padding, output_padding, stride, dilation, groups).
        input_shape: (batch, channel, *spatial).

    Returns:
        The weight in oneDNN's blocked layout.
    """
    return torch.ops.mkldnn._reorder_convolution_transpose_weight(weight, *geometry, list(input_shape))


def apply_convolution(
    features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Sequence, slope: float
) -> torch.Tensor:
    """Compute leaky_relu(conv(features)).

    Args:
        features: (batch, channel, *spatial).
        weight: The packed weight.
        bias: (output channel,), or None.
        geometry: (padding, stride, dilation, groups).
        slope: The negative slope: 1 for no activation.

    Returns:
        A channels-last tensor.
    """
    activation = ("none", []) if slope == 1 else ("leaky_relu", [slope])
    return torch.ops.mkldnn._convolution_pointwise(features, weight, bias, *geometry, *activation, "")


def add_convolution(
    output: torch.Tensor, features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Sequence
) -> None:
    """Add conv(features) to `output` in place.

    Args:
        output: A tensor of the convolution's output shape.
        features: (batch, channel, *spatial).
        weight: The packed weight.
        bias: (output channel,), or None.
        geometry: (padding, stride, dilation, groups).
    """
    torch.ops.mkldnn._convolution_pointwise_.binary(
        output, features, weight, bias, *geometry, "add", None, None, [], ""
    )


def apply_transposed_convolution(
    features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Sequence
) -> torch.Tensor:
    """Compute conv_transpose(features).

    Args:
        features: (batch, channel, *spatial).
        weight: The packed weight.
        bias: (output channel,), or None.
        geometry: (padding, output_padding, stride, dilation, groups).

    Returns:
        A channels-last tensor.
    """
    return torch.ops.mkldnn._convolution_transpose_pointwise(features, weight, bias, *geometry, "none", [], "")

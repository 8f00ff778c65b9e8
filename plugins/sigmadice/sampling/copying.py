"""Independent eager copies of networks, including those on which `copy.deepcopy` fails."""

import copy
import functools
from collections import defaultdict
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from sigmadice.sampling.optimization.torch_internals import COMPILED_SOURCE_ATTRIBUTE, HOOK_ATTRIBUTES, get_children
from sigmadice.sampling.references import (
    find_reachable,
    get_cell_values,
    get_global_values,
    get_references,
    get_wrapped_name,
)
from sigmadice.sampling.wrappers import CallableNetwork, unwrap_network

DEEPCOPY_PROTOCOL = 4  # The pickle protocol that `copy.deepcopy` uses.


class EagerWrapper(nn.Module):
    """Replaces a nested `torch.compile` or data-parallel wrapper, with the same state-dict keys and hooks.

    Args:
        wrapped_name: The name of the child to call, which is assigned later.
    """

    def __init__(self, wrapped_name: str) -> None:
        super().__init__()
        self.wrapped_name = wrapped_name

    def __getattr__(self, name: str) -> Any:
        # A `torch.compile` wrapper exposes the attributes of its module.
        modules = get_children(self)
        if name in modules or not modules or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(modules[self.wrapped_name], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped module.

        Args:
            args: The positional arguments of the wrapped object.
            kwargs: The keyword arguments of the wrapped object.

        Returns:
            Its output.
        """
        return getattr(self, self.wrapped_name)(*args, **kwargs)


class _EagerFunction:
    """Replaces a compiled function. `source` is assigned after the copy, because it can refer back to the network."""

    source: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.source(*args, **kwargs)


@torch.no_grad()
def copy_network(network: Any) -> nn.Module:
    """Copy `network`, without modifying it.

    Cached activations lose their autograd history. Closures that refer to the network are bound to the copy. Objects
    that cannot be copied, such as locks and open files, are shared.

    Args:
        network: Anything that `unwrap_network` accepts.

    Returns:
        An unwrapped, uncompiled module in evaluation mode, whose parameters need no gradient.
    """
    module = unwrap_network(network)
    reachable = find_reachable([module], get_references)
    copied_ids = _select_copied_ids(reachable)
    memo: dict[int, Any] = {}
    replaced_values = []
    for key, value in reachable.items():
        if key not in copied_ids:
            memo[key] = value
        elif isinstance(value, torch.Tensor):
            if not value.is_leaf:
                memo[key] = value.detach().clone()
        elif isinstance(value, FunctionType) or get_wrapped_name(value):
            memo[key] = _create_replacement(value)
            replaced_values.append(value)
        elif not isinstance(value, nn.Module) and not _is_copyable(value):
            memo[key] = value
    result = copy.deepcopy(module, memo)
    for value in replaced_values:
        _complete_replacement(value, memo)
    for key, value in reachable.items():
        if memo.get(key, value) is not value:
            _replace_functions(memo[key], memo)
    for layer in result.modules():
        if source := getattr(vars(type(layer)).get("forward"), COMPILED_SOURCE_ATTRIBUTE, None):
            layer.forward = MethodType(source, layer)
    for parameter in result.parameters():
        parameter.requires_grad_(False)
    return result.eval()


def _select_copied_ids(reachable: dict[int, Any]) -> set[int]:
    """Select the modules, their attributes, and the functions and objects through which either is reachable."""

    def get_owned_references(value: Any) -> list[Any]:
        if isinstance(value, CallableNetwork):
            return [attribute for attribute in get_references(value) if attribute is not value.function]
        return [] if isinstance(value, FunctionType) else get_references(value)

    owned = find_reachable(
        (value for value in reachable.values() if isinstance(value, nn.Module)), get_owned_references
    )
    referrers = defaultdict(list)
    for value in reachable.values():
        for reference in get_references(value):
            referrers[id(reference)].append(value)
    mutable = (
        value
        for value in owned.values()
        if not isinstance(value, FunctionType | tuple) or hasattr(value, COMPILED_SOURCE_ATTRIBUTE)
    )
    return set(find_reachable(mutable, lambda value: referrers[id(value)]))


def _is_copyable(value: Any) -> bool:
    if hasattr(value, "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(DEEPCOPY_PROTOCOL)
    except (TypeError, RuntimeError, NotImplementedError):
        return False
    return True


def _create_replacement(value: Any) -> Any:
    if name := get_wrapped_name(value):
        return EagerWrapper(name)
    if hasattr(value, COMPILED_SOURCE_ATTRIBUTE):
        return _EagerFunction()
    cells = tuple(CellType() for _ in value.__closure__ or ())
    return FunctionType(value.__code__, dict(value.__globals__), value.__name__, None, cells)


def _get_replacement(value: Any, memo: dict[int, Any]) -> Any:
    """Return `value` with its functions replaced: from Python 3.14, `deepcopy` does not look them up in `memo`."""
    if type(value) is tuple:
        return tuple(_get_replacement(item, memo) for item in value)
    return memo.get(id(value), value) if isinstance(value, FunctionType) else value


def _replace_functions(container: Any, memo: dict[int, Any]) -> None:
    """Replace, in place, the functions that a copied list, dict, partial or object holds."""
    if isinstance(container, functools.partial):
        state = (container.func, container.args, container.keywords, vars(container))
        container.__setstate__(_get_replacement(state, memo))  # type: ignore[attr-defined]
    items = container if isinstance(container, dict | list) else getattr(container, "__dict__", {})
    for key, item in list(enumerate(items) if isinstance(items, list) else items.items()):
        if isinstance(item, FunctionType):
            items[key] = _get_replacement(item, memo)


def _complete_replacement(value: Any, memo: dict[int, Any]) -> None:
    def copy_reference(reference: Any) -> Any:
        return _get_replacement(copy.deepcopy(reference, memo), memo) if get_references([reference]) else reference

    replacement = memo[id(value)]
    if name := get_wrapped_name(value):
        for attribute in (*HOOK_ATTRIBUTES, name):
            setattr(replacement, attribute, copy_reference(getattr(value, attribute)))
    elif isinstance(replacement, _EagerFunction):
        replacement.source = copy_reference(getattr(value, COMPILED_SOURCE_ATTRIBUTE))
    else:
        for index, reference in get_cell_values(value).items():
            replacement.__closure__[index].cell_contents = copy_reference(reference)
        for name, reference in get_global_values(value).items():
            replacement.__globals__[name] = copy_reference(reference)
        replacement.__defaults__ = copy_reference(value.__defaults__)
        replacement.__kwdefaults__ = copy_reference(value.__kwdefaults__)

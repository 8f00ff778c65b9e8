"""Traversal of the objects that a network or a callable refers to, closures included."""

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from sigmadice.sampling.optimization.torch_internals import (
    COMPILED_MODULE_ATTRIBUTE,
    COMPILED_SOURCE_ATTRIBUTE,
    COMPILED_WRAPPER_CLASS_NAME,
    HOOK_ATTRIBUTES,
)

ATOMIC_TYPES = (type(None), int, float, complex, str, bytes, type, ModuleType, logging.Logger)


def get_wrapped_name(value: object) -> str | None:
    """Match a `torch.compile` or data-parallel wrapper.

    Args:
        value: Any object.

    Returns:
        The name of the child that it calls, or None for any other value.
    """
    if isinstance(value, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    is_compiled = any(base.__name__ == COMPILED_WRAPPER_CLASS_NAME for base in type(value).__mro__)
    return COMPILED_MODULE_ATTRIBUTE if is_compiled else None


def get_cell_values(function: FunctionType) -> dict[int, Any]:
    """Read the closure of `function`.

    Args:
        function: A Python function.

    Returns:
        The values of its assigned cells, by cell index.
    """
    values = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            values[index] = cell.cell_contents
    return values


def get_global_values(function: FunctionType) -> dict[str, Any]:
    """Read the global variables that `function` names.

    Args:
        function: A Python function.

    Returns:
        The values by name, except functions imported from other Python modules.
    """
    namespace = function.__globals__
    values = {name: namespace[name] for name in _get_names(function.__code__) if name in namespace}
    return {
        name: value
        for name, value in values.items()
        if not isinstance(value, FunctionType)
        or value.__globals__ is namespace
        or hasattr(value, COMPILED_SOURCE_ATTRIBUTE)
    }


def _get_names(code: CodeType) -> list[str]:
    nested_names = [name for value in code.co_consts if isinstance(value, CodeType) for name in _get_names(value)]
    return [*code.co_names, *nested_names]


def get_references(value: Any) -> list[Any]:
    """List the objects that `value` refers to directly.

    Args:
        value: Any object.

    Returns:
        The objects, except those of `ATOMIC_TYPES`. Tensors and TorchScript modules have none.
    """
    references: Iterable[Any]
    if isinstance(value, torch.Tensor | torch.jit.ScriptModule):
        references = ()
    elif name := get_wrapped_name(value):
        references = [getattr(value, attribute) for attribute in (name, *HOOK_ATTRIBUTES)]
    elif isinstance(value, dict):
        references = value.values()
    elif isinstance(value, list | tuple | set | deque):
        references = value
    elif isinstance(value, MethodType):
        references = [value.__self__]
    elif isinstance(value, functools.partial):
        references = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType) and hasattr(value, COMPILED_SOURCE_ATTRIBUTE):
        references = [getattr(value, COMPILED_SOURCE_ATTRIBUTE)]
    elif isinstance(value, FunctionType):
        cells = get_cell_values(value).values()
        references = [*cells, *get_global_values(value).values(), value.__defaults__, value.__kwdefaults__]
    else:
        references = getattr(value, "__dict__", {}).values()
    return [reference for reference in references if not isinstance(reference, ATOMIC_TYPES)]


def find_reachable(roots: Iterable[Any], get_neighbors: Callable[[Any], Iterable[Any]]) -> dict[int, Any]:
    """Traverse an object graph in breadth-first order.

    Args:
        roots: The objects to start from.
        get_neighbors: Returns the objects to visit after a given one.

    Returns:
        `roots` and every reachable object, by `id`.
    """
    reachable: dict[int, Any] = {}
    pending = deque(roots)
    while pending:
        value = pending.popleft()
        if id(value) not in reachable:
            reachable[id(value)] = value
            pending.extend(get_neighbors(value))
    return reachable

"""Flat, path-free descriptions of the settings of live Python objects.

How an object is described depends on whose code it is:

- User code: by its bytecode, and its attributes other than state.
- A library's class: by its name and public attributes.
- sigmadice's class: by its name and what its method `get_fingerprint_settings` returns, if it has one. Calibrations
  store these descriptions, so they must not depend on our attribute names, private classes or source.
"""

import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from monai.transforms import Transform
from pydantic import BaseModel
from torch import nn

from sigmadice.io.files import compute_file_digest
from sigmadice.runs.code_analysis import (
    ENTRY_METHODS,
    find_constructed_names,
    find_state_names,
    find_used_names,
    find_written_attributes,
    find_written_variables,
    get_parameter_names,
    is_library_code,
    is_own_code,
    list_user_methods,
    tokenize_code,
)
from sigmadice.runs.value_formatting import PATH_PREFIX, compute_digest, format_value, is_path, shorten_value
from sigmadice.sampling.optimization.torch_internals import COMPILED_MODULE_ATTRIBUTE, get_children, tree_leaves

# Settings that do not change a mask.
IGNORED_ATTRIBUTE = re.compile(
    r"(^|_)(device|workers|threads|verbose|progress|logger|logging|cache|cached|buffer_(steps|dim)|batch_size|meta_keys?)(_|$)"
    r"|^_*(log|save|output|out)_(dir|path|file|folder|level)|^_*(R|training|inplace|allow_missing_keys|image_only"
    r"|track_meta|cpu_thresh|roi_weight_map|to_onehot|to_tensor|overwriting|use_checkpoint|tracing)$"
)
PATH_ATTRIBUTE = re.compile(r"(^|_)(dir|directory|folder|root|path|file|filename)s?$")
NUMBER_LITERAL = re.compile(r"(?<![\w.])-?\d[\d.]*(?:e-?\d+)?")
STATEFUL_LIBRARY_MODULES = ("logging", "threading", "_thread", "numpy.random")
MODULE_BOOKKEEPING_ATTRIBUTES = frozenset(vars(nn.Module()))
MAX_DEPTH = 8
# Code and the attributes of layers are described from this depth on, which limits the cost for a large network.
CODE_DEPTH = MAX_DEPTH - 3

Entries = Iterator[tuple[str, str]]


def get_attributes(instance: Any) -> dict[str, Any]:
    """Get the attributes of an object that may be settings.

    Args:
        instance: any object.

    Returns:
        The values by name, without state, `IGNORED_ATTRIBUTE`s and the private attributes of a library's class.
    """
    class_: type = type(instance)
    attributes = dict(getattr(instance, "__dict__", {}))
    if is_own_code(class_) and not isinstance(instance, BaseModel):  # The fields of our models are stored names.
        attributes = instance.get_fingerprint_settings() if hasattr(instance, "get_fingerprint_settings") else {}
        excluded_names: Collection[str] = ()
    elif is_library_code(class_):
        excluded_names = find_state_names(class_) | {name for name in attributes if name.startswith("_")}
    else:
        excluded_names = find_state_names(class_) - get_parameter_names(class_)
    return {
        name: value
        for name, value in attributes.items()
        if name not in excluded_names and not IGNORED_ATTRIBUTE.search(name)
    }


def describe_object(key: str, value: Any, hash_strings: bool = True, depth: int = 0) -> Entries:
    """Describe `value` and, recursively, its attributes.

    Args:
        key: the dotted name of `value`, which is the prefix of every yielded key.
        value: plain data, a container, a function, a network or any other instance.
        hash_strings: see `format_value`.
        depth: the nesting level. Recursion stops at `MAX_DEPTH`, which also ends reference cycles.

    Yields:
        (key, text) pairs. A file is described by its content, and a directory is not described.
    """
    if depth > MAX_DEPTH or inspect.ismodule(value):
        return
    if is_path(value) or (isinstance(value, str) and PATH_ATTRIBUTE.search(key.rpartition(".")[2])):
        if os.path.isfile(value):  # noqa: PTH113 (before Python 3.14, Path.is_file raises for an overlong name)
            yield key, compute_digest(compute_file_digest(Path(value)))
    elif (text := format_value(value, hash_strings)) is not None:
        yield key, shorten_value(text)
    elif isinstance(value, Mapping | list | tuple):
        yield key, f"{len(value)} items"
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            item_key = name if isinstance(name, int) else compute_digest(str(name))
            yield from describe_object(f"{key}.{item_key}", item, hash_strings, depth + 1)
    elif isinstance(value, nn.Module):
        yield key, type(value).__name__
        yield f"{key}.weights", _compute_module_digest(value)
        yield from describe_network(key, value, depth + 1)
    elif isinstance(value, functools.partial):
        yield from describe_object(key, [value.func, value.args, value.keywords], True, depth + 1)
    elif inspect.isroutine(value):
        yield from _describe_function(key, value, depth)
    else:
        yield from describe_instance(key, value, get_attributes(value), depth)


def describe_instance(key: str, instance: Any, attributes: Mapping[str, Any], depth: int = 0) -> Entries:
    """Describe the class of an object and some of its attributes.

    Args:
        key: the prefix of every yielded key.
        instance: the object.
        attributes: the attributes to describe, by name.
        depth: see `describe_object`.

    Yields:
        (key, text) pairs.
    """
    class_ = type(instance)
    is_library = is_library_code(class_)
    yield key, class_.__name__
    if is_library and class_.__module__.startswith(STATEFUL_LIBRARY_MODULES):
        return
    if not is_library:
        yield f"{key}.code", _compute_class_digest(class_, depth)
    for name, value in attributes.items():
        # A mapping may hold the user's class names, also in our own plan.
        yield from describe_object(f"{key}.{name}", value, not is_library or isinstance(value, Mapping), depth + 1)


def describe_network(key: str, network: nn.Module, depth: int = 0) -> Entries:
    """Describe the layer types, hyperparameters and forward hooks of a network, without its state dict.

    Args:
        key: the prefix of every yielded key.
        network: the network, which may be wrapped by `DataParallel` or `torch.compile`.
        depth: see `describe_object`.

    Yields:
        (key, text) pairs. Each hyperparameter has one pair for each layer type, however deep the network is.
    """
    own_parts = _find_own_parts(network)
    state_names = _find_network_state_names(network)
    layer_names: list[str] = []
    hooks = []
    texts_by_key: dict[str, list[str]] = defaultdict(list)
    own_texts_by_key: dict[str, set[str]] = defaultdict(set)
    for module in network.modules():
        hooks += [(len(layer_names), _summarize_object(hook, depth)) for hook in _list_user_hooks(module)]
        is_own_part = id(module) in own_parts
        if _is_wrapper(module) or (is_own_part and is_own_code(type(module))):
            continue
        layer_name = module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
        if layer_name not in layer_names and not is_library_code(type(module)):
            yield f"{key}.{layer_name}.code", _compute_class_digest(type(module), depth)
        if not is_own_part:
            layer_names.append(layer_name)
        for name, text in _describe_layer(module, state_names, depth):
            if is_own_part:
                own_texts_by_key[f"{key}.{layer_name}.{name}"].add(text)
            else:
                texts_by_key[f"{key}.{layer_name}.{name}"].append(text)
    yield f"{key}.layers", compute_digest(" ".join(layer_names))
    yield f"{key}.hooks", compute_digest(str(hooks)) if hooks else "None"
    for attribute_key, own_texts in own_texts_by_key.items():
        texts_by_key[attribute_key] += sorted(own_texts)
    for attribute_key, texts in texts_by_key.items():
        yield attribute_key, shorten_value(texts[0] if len(set(texts)) == 1 else ", ".join(texts))


def _is_wrapper(module: nn.Module) -> bool:
    is_compiled = COMPILED_MODULE_ATTRIBUTE in get_children(module)
    return is_compiled or isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)


def _find_own_parts(network: nn.Module) -> set[int]:
    """Return the ids of the library layers inside sigmadice's networks, whose order and count are not described."""
    return {
        id(part)
        for module in network.modules()
        if type(module).__module__.startswith("sigmadice.networks")
        for part in module.modules()
        if part is not module and is_library_code(type(part))
    }


def _list_user_hooks(module: nn.Module) -> list[Any]:
    """Return the user's forward hooks, and a function that replaces `forward` on this instance."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if not isinstance(module, torch.jit.ScriptModule) and not _is_wrapper(module) and "forward" in vars(module):
        hooks.append(module.forward)
    return [hook for hook in hooks if not is_library_code(_get_definition(hook))]


def _get_definition(callable_: Any) -> Any:
    """Return the function that `callable_` runs, or its class if it is an instance."""
    while isinstance(callable_, functools.partial):
        callable_ = callable_.func
    return getattr(callable_, "__func__", callable_) if inspect.isroutine(callable_) else type(callable_)


def _find_network_state_names(network: nn.Module) -> set[str]:
    """Return the attributes that a layer or a hook writes. It may write them on any other layer."""
    names: set[str] = set()
    for module in network.modules():
        for definition in (type(module), *map(_get_definition, _list_user_hooks(module))):
            if inspect.isfunction(definition):
                names |= find_written_attributes(definition.__code__)
            elif inspect.isclass(definition) and not is_library_code(definition):
                names |= find_state_names(cast(type, definition))
    return names


def _describe_layer(module: nn.Module, state_names: Collection[str], depth: int) -> Entries:
    """Describe the attributes of one module. `state_names` is from `_find_network_state_names`."""
    if isinstance(module, torch.jit.ScriptModule):
        if module._c._has_method("forward"):
            yield "constants", compute_digest(" ".join(NUMBER_LITERAL.findall(module.code)))
        return
    class_: type = type(module)
    is_library = is_library_code(class_)
    depth = max(depth, CODE_DEPTH)
    for name, value in get_attributes(module).items():
        if name in MODULE_BOOKKEEPING_ATTRIBUTES:
            continue
        is_parameter = name.lstrip("_") in get_parameter_names(class_)
        text = format_value(value, not is_library)
        is_constant = not is_library and name in find_constructed_names(class_) and name not in state_names
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            if is_parameter or is_constant:
                yield name, _summarize_object(value, depth)
        elif text is not None:
            # Any other tensor or container may be an activation that a hook has cached.
            is_setting = (is_parameter or isinstance(value, int | float | str | tuple)) and not _contains_tensor(value)
            if is_setting or (is_constant and value is not None):
                yield name, text
        elif is_constant and (isinstance(value, Transform | SimpleNamespace) or not is_library_code(type(value))):
            yield from describe_object(name, value, True, depth + 1)
    if not is_library:
        for name in sorted(module._non_persistent_buffers_set):
            if name not in state_names and not IGNORED_ATTRIBUTE.search(name):
                yield name, str(format_value(getattr(module, name, None)))


def _contains_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


def _compute_module_digest(network: nn.Module) -> str:
    """Return a digest of the parameters and buffers of a module other than the evaluator's network."""
    state_names = _find_network_state_names(network)
    texts = []
    for module in network.modules():
        tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
        if not (module.training and getattr(module, "track_running_stats", False)):
            tensors |= dict(module.named_buffers(recurse=False))
        texts += [
            format_value(tensor)
            for name, tensor in tensors.items()
            if name not in state_names and not nn.parameter.is_lazy(tensor)
        ]
    return compute_digest(str(texts))


def _summarize_object(value: Any, depth: int) -> str:
    """Return the whole description of `value` as one digest."""
    return compute_digest(str(sorted(describe_object("", value, True, max(depth, CODE_DEPTH)))))


def _compute_class_digest(class_: type, depth: int) -> str:
    """Return a digest of the user's methods and constants. A constructor is described by the attributes it sets."""
    parts = [
        (name, _summarize_object(function, depth))
        for name, function in list_user_methods(class_)
        if name in ENTRY_METHODS or not name.startswith("__")
    ]
    for base in class_.__mro__:
        if not is_library_code(base):
            parts += [
                (name, str(format_value(member)))
                for name, member in sorted(vars(base).items())
                if not (name.startswith("_") or name in find_state_names(class_) or IGNORED_ATTRIBUTE.search(name))
            ]
    return compute_digest(str(parts))


def _describe_function(key: str, function: Any, depth: int) -> Entries:
    if inspect.ismethod(function):
        if not isinstance(function.__self__, nn.Module):
            yield from describe_object(f"{key}.self", function.__self__, True, depth + 1)
        function = function.__func__
    function = inspect.unwrap(function)
    if is_library_code(function) or not inspect.isfunction(function):
        yield key, getattr(function, "__name__", type(function).__name__)
        # A library's wrapper may hold the user's function.
        if inspect.isfunction(function) and function.__closure__ and not is_own_code(function):
            yield from describe_object(f"{key}.closure", inspect.getclosurevars(function).nonlocals, True, depth + 1)
        return
    code = function.__code__
    yield key, compute_digest(str([_format_token(token) for token in tokenize_code(code)]))
    used_names = find_used_names(code)
    state_names = find_written_variables(code)
    member_names = used_names - find_written_attributes(code)
    variables = {name: function.__globals__[name] for name in used_names & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        variables[name] = cell.cell_contents
    # MONAI passes every resolved id of the config to an expression, which reads only those that it names.
    references = variables.pop("__local_refs", {})
    variables |= {name: references[name] for name in used_names & references.keys()}
    variables |= {"defaults": function.__defaults__, "keyword_defaults": function.__kwdefaults__}
    for name, value in variables.items():
        if name not in state_names and not IGNORED_ATTRIBUTE.search(name):
            yield from describe_object(f"{key}.{name}", value, True, depth + 1)
            yield from _describe_namespace(f"{key}.{name}", value, member_names, depth + 1)


def _format_token(token: Any) -> str | None:
    """Format a token of code. Whether a relative path in it exists must not change the text."""
    if isinstance(token, str):
        return "path" if PATH_PREFIX.match(token) else token
    return format_value(token, hash_strings=False)


def _describe_namespace(key: str, namespace: Any, names: Collection[str], depth: int) -> Entries:
    """Describe the members `names` of the user's module or class, such as `constants.WINDOW`."""
    if depth > MAX_DEPTH or not (inspect.ismodule(namespace) or inspect.isclass(namespace)):
        return
    if is_library_code(namespace):
        return
    # The functions of an installed package, such as OpenCV, change with its releases.
    is_installed = "-packages" in str(vars(namespace).get("__file__"))
    for name in sorted(names):
        member = inspect.getattr_static(namespace, name, None)
        if member is None or name.startswith("__") or IGNORED_ATTRIBUTE.search(name):
            continue
        if inspect.ismodule(member) or inspect.isclass(member):
            yield from _describe_namespace(f"{key}.{name}", member, names, depth + 1)
        elif not is_installed or format_value(member) is not None:
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            yield from describe_object(f"{key}.{name}", member, True, depth)

"""Bytecode analysis for the pipeline fingerprint: whose code a definition is, and which names it reads and writes.

An attribute that is written while an image is processed is *state*: it depends on the data, and is no setting.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

OWN_PACKAGE = "sigmadice"
# The code of these packages is identified by name, so that a new release does not change a fingerprint.
LIBRARIES = {
    OWN_PACKAGE,
    *("monai", "torch", "torchvision", "ignite", "numpy", "scipy", "skimage"),
    *("nnunetv2", "dynamic_network_architectures"),
    *sys.stdlib_module_names,
}
# The methods through which a library passes an image to an object.
LIBRARY_ENTRY_METHODS = ("__call__", "forward", "randomize")
ITEM_METHODS = ("__getitem__", "__getitems__", "__iter__", "_transform")
ENTRY_METHODS = (*LIBRARY_ENTRY_METHODS, *ITEM_METHODS, "inverse")
CONSTRUCTORS = ("__init__", "__post_init__")
MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
MUTATING_METHODS |= {"add_", "copy_", "fill_", "lerp_", "mul_", "zero_"}
CONVERSION_METHODS = {"to", "cuda", "cpu", "type", "type_as"}
NAME_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
NAME_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


def _get_package_name(definition: Any) -> str | None:
    if inspect.ismodule(definition):
        return definition.__name__.partition(".")[0]
    if getattr(definition, "__name__", "") == "<lambda>":
        return None  # A config expression is evaluated with the globals of a MONAI module.
    return str(getattr(definition, "__module__", None) or "builtins").partition(".")[0]


def is_library_code(definition: Any) -> bool:
    """Test whether code belongs to a library. All other code is *user code*.

    Args:
        definition: a module, class or function.

    Returns:
        Whether its package is one of `LIBRARIES`.
    """
    return _get_package_name(definition) in LIBRARIES


def is_own_code(definition: Any) -> bool:
    """Test whether code belongs to sigmadice.

    Args:
        definition: a module, class or function.

    Returns:
        Whether its package is `OWN_PACKAGE`.
    """
    return _get_package_name(definition) == OWN_PACKAGE


def tokenize_code(code: CodeType) -> Iterator[Any]:
    """Reduce bytecode to tokens that, unlike opcodes, are mostly stable across Python versions.

    Args:
        code: the code of a function.

    Yields:
        The names, constants and operators of `code` and of its nested functions, in order.
    """
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            yield from tokenize_code(value)
        elif isinstance(value, slice):
            yield from (bound for bound in (value.start, value.stop, value.step) if bound is not None)
        elif instruction.opname == "BINARY_OP":
            if instruction.argrepr != "[]":  # Python 3.13 has an opcode of its own for indexing.
                yield instruction.argrepr.replace("/", "divide")
        elif instruction.opname.startswith("UNARY_"):
            yield instruction.opname
        elif value is not None and (
            instruction.opcode in (*dis.hasconst, *dis.hasname, *dis.hascompare)
            or instruction.opname == "LOAD_SMALL_INT"
        ):
            yield value


@functools.cache
def find_used_names(code: CodeType) -> frozenset[str]:
    """Find the names that a function may read.

    Args:
        code: the function's code object.

    Returns:
        Its attribute names, global names and string constants.
    """
    return frozenset(token for token in tokenize_code(code) if isinstance(token, str))


def _list_nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.cache
def _find_writes(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Return the instructions that name the target of `name = ...`, `name[key] = ...` or `name.append(...)`."""
    instructions = list(dis.get_instructions(code))
    writes = []
    conversions = set()
    for load, method in itertools.pairwise(instructions):
        if load.opname in NAME_LOADS and method.opname == "LOAD_ATTR":
            if method.argval in MUTATING_METHODS:
                writes.append(load)
            elif method.argval in CONVERSION_METHODS:
                conversions.add((load.argval, _get_source_position(load)[0]))
    # The instructions of `a.b[key] = ...` that load `a`, load `b` and store the item all start at one position.
    last_load_by_position = {}
    for instruction in instructions:
        position = _get_source_position(instruction)
        if instruction.opname in NAME_LOADS:
            last_load_by_position[position] = instruction
        elif instruction.opname in ("STORE_SUBSCR", "STORE_SLICE") and position in last_load_by_position:
            writes.append(last_load_by_position[position])
        elif instruction.opname in NAME_STORES and (instruction.argval, position[0]) not in conversions:
            writes.append(instruction)
    return (*writes, *itertools.chain.from_iterable(map(_find_writes, _list_nested_code(code))))


def find_written_attributes(code: CodeType) -> set[str]:
    """Find the attributes, of any object, that `code` or one of its nested functions assigns or mutates.

    Args:
        code: the code of a function.

    Returns:
        The names. A statement such as `self.name = self.name.to(device)` keeps the value, and does not count.
    """
    return {write.argval for write in _find_writes(code) if write.opname.endswith("_ATTR")}


def find_written_variables(code: CodeType) -> set[str]:
    """Find the variables that a function or one of its nested functions assigns or mutates.

    Args:
        code: the function's code object.

    Returns:
        The names of those globals and closure variables.
    """
    return {write.argval for write in _find_writes(code) if not write.opname.endswith("_ATTR")}


def _get_source_position(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _unwrap_function(member: Any) -> FunctionType | None:
    """Return the Python function behind a method, a property or a decorated function."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    return function if inspect.isfunction(function) else None


def list_user_methods(class_: type) -> list[tuple[str, FunctionType]]:
    """List the methods and properties that user code defines.

    Args:
        class_: the class, whose bases are included.

    Returns:
        The name and function of each.
    """
    return [
        (name, function)
        for base in class_.__mro__
        if not is_library_code(base)
        for name, member in sorted(vars(base).items())
        if (function := _unwrap_function(member))
    ]


def find_reachable_code(class_: type, method_names: Collection[str]) -> set[CodeType]:
    """Find the user code that some methods may run.

    Args:
        class_: any class.
        method_names: the methods to start from.

    Returns:
        The code of those methods, and recursively of the user's methods and global functions that they name.
    """
    methods = list_user_methods(class_)
    pending = [function for name, function in methods if name in method_names]
    reachable: set[CodeType] = set()
    while pending:
        function = pending.pop()
        if function.__code__ in reachable:
            continue
        reachable.add(function.__code__)
        used_names = find_used_names(function.__code__)
        # A constructor that a method names belongs to another object.
        pending += [method for name, method in methods if name in used_names and name not in CONSTRUCTORS]
        global_functions = (_unwrap_function(function.__globals__.get(name)) for name in used_names)
        pending += [callee for callee in global_functions if callee and not is_library_code(callee)]
    return reachable


def _collect_written_attributes(code_objects: Iterable[CodeType]) -> frozenset[str]:
    return frozenset().union(*map(find_written_attributes, code_objects))


@functools.cache
def find_constructed_names(class_: type) -> frozenset[str]:
    """Find the attributes that the user's constructors assign.

    Args:
        class_: the class, whose bases are included.

    Returns:
        The attribute names.
    """
    return _collect_written_attributes(find_reachable_code(class_, CONSTRUCTORS))


@functools.cache
def find_state_names(class_: type) -> frozenset[str]:
    """Find the attributes that may be written while an instance processes an image, such as a counter or a cache.

    Args:
        class_: any class.

    Returns:
        The names that `ENTRY_METHODS` and their helpers write, and those that the constructor's nested functions
        (usually hooks) write. If the class has none of `ENTRY_METHODS`, any method but a setter may be called.
    """
    constructor_code = find_reachable_code(class_, CONSTRUCTORS)
    entry_names = [name for name in ENTRY_METHODS if any(name in vars(base) for base in class_.__mro__)]
    if not entry_names:
        entry_names = [
            name
            for name, function in list_user_methods(class_)
            if function.__code__ not in constructor_code and not name.startswith("set")
        ]
    code_objects = find_reachable_code(class_, entry_names)
    for code in constructor_code:
        code_objects.update(_list_nested_code(code))
    for base in filter(is_library_code, class_.__mro__):
        functions = (_unwrap_function(vars(base).get(name)) for name in LIBRARY_ENTRY_METHODS)
        code_objects.update(function.__code__ for function in functions if function)
    return _collect_written_attributes(code_objects)


@functools.cache
def get_parameter_names(class_: type) -> frozenset[str]:
    """Get the parameters of a class's constructors.

    Args:
        class_: the class, whose bases are included.

    Returns:
        The parameter names.
    """
    constructors = filter(inspect.isfunction, (vars(base).get("__init__") for base in class_.__mro__))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)

"""Reading and validating users' YAML files, and resolving the paths that users write in files."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.io.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODE_COUNT, check_file_size

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError

TAG_PREFIX = "tag:yaml.org,2002:"
MAX_QUOTED_VALUE_LENGTH = 40


class _Loader(yaml.SafeLoader):
    """Reads `007`, `2024_01`, `no` and dates as strings and `1e-3` as a float, and refuses duplicate keys."""

    yaml_implicit_resolvers = {
        first_character: [
            (tag, pattern) for tag, pattern in resolvers if tag in (f"{TAG_PREFIX}null", f"{TAG_PREFIX}merge")
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(f"{TAG_PREFIX}bool", re.compile(r"(true|false)$", re.IGNORECASE), list("tTfF"))
_Loader.add_implicit_resolver(f"{TAG_PREFIX}int", re.compile(r"[-+]?(0|[1-9]\d*)$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{TAG_PREFIX}float",
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"),
    list("-+.0123456789"),
)


def read_yaml(path: Path) -> Any:
    """Read a YAML or JSON file.

    Args:
        path: the file.

    Returns:
        Its content, as built-in types.

    Raises:
        InputError: if the file is missing, malformed, not UTF-8, or exceeds a size limit.
    """
    check_file_size(path, MAX_YAML_BYTES)
    content = path.read_bytes()
    try:
        _check_expanded_size(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; write a Windows path without double quotes" if "double-quoted" in str(error.context) else ""
        raise InputError(f"{path}{location}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, KeyError) as error:
        raise InputError(f"{path}: {error}") from None


def _check_expanded_size(content: bytes) -> None:
    """Limit the depth and the node count, with aliases expanded, before any object is constructed."""
    node_count_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    node_count = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            # An alias inside its own anchor expands infinitely.
            node_count_by_anchor[event.anchor] = MAX_YAML_NODE_COUNT
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            node_count_by_anchor[anchor] = node_count - start_count
        node_count += node_count_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_YAML_DEPTH or node_count > MAX_YAML_NODE_COUNT:
            raise ValueError(f"past the limit of {MAX_YAML_DEPTH} levels of nesting or {MAX_YAML_NODE_COUNT:,} values")


def read_yaml_mapping(path: Path, known_keys: Collection[str], required_keys: Collection[str]) -> dict[str, Any]:
    """Read a YAML file of settings, and check its top-level keys, which are case-insensitive.

    Args:
        path: the file.
        known_keys: the valid keys, in lower case.
        required_keys: the keys that the error names if the file is not a mapping.

    Returns:
        The values by lower-case key, without the keys whose value is null.

    Raises:
        InputError: if the file is not a mapping, or has a duplicate or unknown key.
    """
    content = read_yaml(path)
    if not isinstance(content, dict):
        required_lines = " and ".join(f"'{key}: ...'" for key in required_keys)
        raise InputError(f"{path}: the file needs at least {required_lines}")
    settings = {str(key).strip().lower(): value for key, value in content.items()}
    if len(settings) < len(content):
        raise InputError(f"{path}: a key appears twice, in different case")
    unknown_keys = [key for key in settings if key not in known_keys]
    raise_problems([f"{path}: {format_unknown_name_error('key', key, known_keys)}" for key in unknown_keys])
    return {key: value for key, value in settings.items() if value is not None}


def read_validated_yaml[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    """Read a YAML file of settings into a pydantic model.

    Args:
        path: the file.
        model: the class whose fields are the file's keys.

    Returns:
        The validated settings.

    Raises:
        InputError: with one line per invalid key. Unknown keys are reported first and alone, because a mistyped
            required key would also be reported as missing.
    """
    from pydantic import ValidationError  # slow to import

    required_keys = [key for key, field in model.model_fields.items() if field.is_required()]
    try:
        return model.model_validate(read_yaml_mapping(path, model.model_fields, required_keys))
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {problem}" for problem in format_validation_errors(error))) from None


def format_validation_errors(error: "ValidationError") -> list[str]:
    """Format the errors of a pydantic validation.

    Args:
        error: the exception that pydantic raised.

    Returns:
        "key: cause" for the first error of each top-level key, in field order.
    """
    messages: dict[str, str] = {}
    for detail in error.errors():
        if detail["type"] == "missing":
            nested_key = ".".join(map(str, detail["loc"][1:]))
            cause = f"the key '{nested_key}' is required" if nested_key else "this key is required"
        elif detail["type"] == "value_error":
            cause = str(detail["ctx"]["error"])
        else:
            expectation = detail["msg"][0].lower() + detail["msg"][1:]
            cause = f"{expectation}, not {str(detail['input'])[:MAX_QUOTED_VALUE_LENGTH]!r}"
        # A model validator's error has no key.
        prefix = f"{detail['loc'][0]}: " if detail["loc"] else ""
        messages.setdefault(prefix, prefix + cause)
    return list(messages.values())


def resolve_path(base_directory: Path, path_text: str) -> Path:
    """Resolve a path that a user wrote in a file.

    Args:
        base_directory: the directory of that file.
        path_text: an absolute or relative path, which may contain `~` and Windows backslashes.

    Returns:
        The path, joined to `base_directory` if it is relative.
    """
    # `Path.expanduser` raises on a name such as '~x.png'.
    return base_directory / os.path.expanduser(path_text.strip().replace("\\", "/"))  # noqa: PTH111

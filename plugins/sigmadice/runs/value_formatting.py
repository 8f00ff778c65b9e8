"""Canonical text for plain data, as the values of a pipeline fingerprint hold it."""

import enum
import hashlib
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

MAX_VALUE_LENGTH = 60
MAX_LISTED_ARRAY_SIZE = 60
DIGEST_LENGTH = 12
PATH_SEPARATOR = re.compile(r"[/\\]")
# A root directory, a drive, "./", "../" or "~/".
PATH_PREFIX = re.compile(r"([A-Za-z]:|\.\.?|~)?[/\\]")


def compute_digest(content: str | bytes) -> str:
    """Compute a short digest that replaces a long or private value.

    Args:
        content: the value.

    Returns:
        "#" and the first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 of `content`.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return "#" + hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def shorten_value(text: str) -> str:
    """Limit the length of a fingerprint's value.

    Args:
        text: the formatted value.

    Returns:
        `text`, or its digest if it is longer than `MAX_VALUE_LENGTH`.
    """
    return text if len(text) <= MAX_VALUE_LENGTH else compute_digest(text)


def is_path(value: Any) -> bool:
    """Test whether a setting is a file system path.

    Args:
        value: the setting.

    Returns:
        True for a path. A string such as "200/100" is none, despite its slash.
    """
    if isinstance(value, PurePath):
        return True
    if not isinstance(value, str) or not PATH_SEPARATOR.search(value):
        return False
    # Before Python 3.14, the methods of Path raise for an overlong name.
    if PATH_PREFIX.match(value) or os.path.exists(value):  # noqa: PTH110
        return True
    # An output file may not exist yet.
    first_component = PATH_SEPARATOR.split(value)[0]
    return not first_component.isdigit() and os.path.isdir(first_component)  # noqa: PTH112


def format_value(value: Any, hash_strings: bool = True) -> str | None:
    """Format plain data canonically: 2 equals 2.0, a list equals a tuple, and the order of keys is irrelevant.

    Args:
        value: any object.
        hash_strings: whether to replace each string, which may be an identifier, with its digest.

    Returns:
        The text, or None if `value` is or contains anything but plain data. Every path is "path".
    """
    match value:
        case enum.Enum():
            return format_value(value.value, hash_strings)
        case None | bool() | np.bool_():
            return str(value)
        case numbers.Real():
            return f"{float(value):.7g}"
        case str() | PurePath() if is_path(value):
            return "path"
        case str():
            return compute_digest(value) if hash_strings or PATH_SEPARATOR.search(value) else value
        case torch.dtype() | np.dtype():
            return str(value).removeprefix("torch.")
        case torch.device():
            return "device"
        case type():
            return value.__name__
        case slice():
            return format_value([value.start, value.stop, value.step])
        case torch.Tensor():
            return format_value(_convert_to_array(value), hash_strings)
        case np.ndarray() if value.size > MAX_LISTED_ARRAY_SIZE and value.dtype.kind in "biuf":
            return compute_digest(value.astype(np.float32).tobytes())
        case np.ndarray():
            return format_value(value.tolist(), hash_strings)
        case Mapping():
            return _format_items(value.items(), hash_strings, is_ordered=False)
        case set() | frozenset():
            return _format_items(value, hash_strings, is_ordered=False)
        case list() | tuple() | range():
            return _format_items(value, hash_strings, is_ordered=True)
    return None


def _convert_to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double().numpy()


def _format_items(items: Iterable[Any], hash_strings: bool, is_ordered: bool) -> str | None:
    texts = []
    for item in items:
        text = format_value(item, hash_strings)
        if text is None:
            return None
        texts.append(text)
    return f"[{', '.join(texts if is_ordered else sorted(texts))}]"

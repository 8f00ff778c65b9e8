"""Errors in user input, which end a command with a short message instead of a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

__all__ = ["InputError"]

MAX_LISTED_PROBLEMS = 8
MAX_CAUSE_LENGTH = 300
EXIT_MESSAGE_PREFIX = "sigmadice: "


class InputError(ValueError):
    """An invalid file or setting. The message names it and the cause."""


def raise_problems(problems: Sequence[str]) -> None:
    """Raise one error for all `problems`, if there are any.

    Args:
        problems: one message per problem.

    Raises:
        InputError: with the first `MAX_LISTED_PROBLEMS` messages, one per line, and the count of the others.
    """
    if not problems:
        return
    lines = list(problems[:MAX_LISTED_PROBLEMS])
    if omitted_count := len(problems) - len(lines):
        lines.append(f"... and {omitted_count} more")
    raise InputError("\n".join(lines))


def format_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Format the message for a mistyped name.

    Args:
        kind: what the name identifies, such as "setting".
        name: the name as it was typed.
        known_names: the valid names.

    Returns:
        A message that suggests the most similar of `known_names`.
    """
    message = f"unknown {kind} '{name}'"
    suggestions = difflib.get_close_matches(name.lower(), list(known_names), n=1, cutoff=0)
    return f"{message}; did you mean '{suggestions[0]}'?" if suggestions else message


def find_root_cause(error: BaseException) -> BaseException:
    """Unwrap an exception. MONAI wraps it in another for each transform or config item that it passes through.

    Args:
        error: the outermost exception.

    Returns:
        The first `InputError` in the `__cause__` chain, or else the last exception of the chain.
    """
    while error.__cause__ and not isinstance(error, InputError):
        error = error.__cause__
    return error


def describe_root_cause(error: BaseException, include_type: bool = False) -> str:
    """Describe the root cause of an exception in one line.

    Args:
        error: the outermost exception.
        include_type: start with the name of the cause's class, unless the cause is an input error.

    Returns:
        The first line of the cause's message, cut to `MAX_CAUSE_LENGTH`, or its class name if it has no message.
    """
    cause = find_root_cause(error)
    type_name = type(cause).__name__
    lines = str(cause).removeprefix(EXIT_MESSAGE_PREFIX).strip().splitlines()
    if not lines:
        return type_name
    message = lines[0][:MAX_CAUSE_LENGTH]
    if include_type and not isinstance(cause, InputError | SystemExit):
        return f"{type_name}: {message}"
    return message


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Convert input errors to `SystemExit`, which MONAI's config parser and Ignite propagate without a traceback.

    Raises:
        SystemExit: if the block raises `InputError` or `OSError`.
    """
    try:
        yield
    except (InputError, OSError) as error:
        raise SystemExit(f"{EXIT_MESSAGE_PREFIX}{error}") from None

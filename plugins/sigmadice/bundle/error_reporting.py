"""How an error ends a config's run: with one line. Python callers get ordinary exceptions and unchanged loggers."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from sigmadice.bundle.workflow import find_running_workflow
from sigmadice.errors import exit_on_input_error


@contextmanager
def suppress_log_records(logger: logging.Logger, levels: range) -> Iterator[None]:
    """Drop some log records until the context ends.

    Args:
        logger: the logger to filter.
        levels: the levels to drop.
    """

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno not in levels

    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)


@contextmanager
def exit_if_config_runs(loggers: Iterable[logging.Logger] = ()) -> Iterator[None]:
    """Act like `exit_on_input_error` if a bundle's config is the caller, and do nothing otherwise.

    Args:
        loggers: those that would repeat the error with a traceback. Their errors are dropped in this context.
    """
    with ExitStack() as stack:
        if find_running_workflow() is not None:
            stack.enter_context(exit_on_input_error())
            for logger in loggers:
                stack.enter_context(suppress_log_records(logger, range(logging.ERROR, logging.CRITICAL)))
        yield

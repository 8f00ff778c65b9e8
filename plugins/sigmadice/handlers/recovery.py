"""Continuing an evaluation after a batch that the host's network or postprocessing rejects."""

import logging
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from sigmadice.runs.case_listing import CaseBatchLoader, describe_failure
from sigmadice.runs.ignite_internals import (
    fetch_next_batch,
    get_process_function,
    list_event_handlers,
    set_process_function,
    terminate_epoch_immediately,
)

MAX_INITIAL_FAILURES = 10


def skip_failed_batches(engine: Engine, loader: CaseBatchLoader, is_recoverable: Callable[[], bool]) -> None:
    """List the cases of a batch whose iteration raises as failed, and let `engine` process the next batch instead.

    Ignite has no public way to skip an iteration, whose handlers all expect an output.

    Args:
        engine: the evaluator.
        loader: its data loader.
        is_recoverable: whether any case has succeeded. If none has after the last batch, or after
            `MAX_INITIAL_FAILURES` batches, the fault is the pipeline's and the exception is raised.
    """
    process_batch = get_process_function(engine)

    def process_next_valid_batch(engine: Engine, batch: Any) -> Any:
        failure_count = 0
        while True:
            try:
                return process_batch(engine, batch)
            except Exception as error:
                failure_count += 1
                for entry in loader.current_entries:
                    loader.listing.record_failure(entry, describe_failure(error))
                batch = fetch_next_batch(engine)
                if (batch is None or failure_count >= MAX_INITIAL_FAILURES) and not is_recoverable():
                    raise
            if batch is None:
                terminate_epoch_immediately()

    set_process_function(engine, process_next_valid_batch)


def list_error_loggers(engine: Engine) -> list[logging.Logger]:
    """List the loggers that would repeat an exception which the handler reports.

    Args:
        engine: the evaluator.

    Returns:
        The loggers of MONAI's transforms, of `engine` and of its `StatsHandler`s.
    """
    handlers = list_event_handlers(engine, Events.EXCEPTION_RAISED)
    owners = [engine, *(getattr(handler, "__self__", None) for handler in handlers)]
    loggers = [getattr(owner, "logger", None) for owner in owners]
    return [logging.getLogger("monai.transforms.transform"), *filter(None, loggers)]

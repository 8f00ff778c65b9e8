"""The only uses of Ignite's private names, for which it has no public equivalent.

tests/runs/test_ignite_internals.py checks each function against the installed release.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from ignite.engine import Engine
from ignite.engine.engine import _EngineTerminateSingleEpochException

ProcessFunction = Callable[[Engine, Any], Any]


def list_event_handlers(engine: Engine, event: Any) -> list[Callable]:
    """List the handlers of an event.

    Args:
        engine: the engine.
        event: one of its events.

    Returns:
        The handlers, in the order in which `engine` calls them.
    """
    return [handler for handler, _, _ in engine._event_handlers.get(event, ())]


def get_process_function(engine: Engine) -> ProcessFunction:
    """Get the function that an engine calls with each batch.

    Args:
        engine: the engine.

    Returns:
        A function of the engine and the batch.
    """
    return engine._process_function


def set_process_function(engine: Engine, process_function: ProcessFunction) -> None:
    """Replace the function that an engine calls with each batch.

    Args:
        engine: the engine.
        process_function: a function of the engine and the batch.
    """
    engine._process_function = process_function


def fetch_next_batch(engine: Engine) -> Any:
    """Advance the data iterator of a running engine within the current iteration.

    Args:
        engine: the engine, whose `state.batch` is replaced.

    Returns:
        The next batch, or None after the last.
    """
    assert engine._dataloader_iter is not None
    engine.state.batch = next(engine._dataloader_iter, None)
    return engine.state.batch


def terminate_epoch_immediately() -> NoReturn:
    """End the epoch from inside the process function. Unlike `Engine.terminate_epoch`, skip ITERATION_COMPLETED.

    Raises:
        _EngineTerminateSingleEpochException: always. The engine catches it.
    """
    raise _EngineTerminateSingleEpochException

"""The private names of Ignite that sigmadice uses behave as it assumes."""

from ignite.engine import Engine, Events

from sigmadice.runs.ignite_internals import (
    fetch_next_batch,
    get_process_function,
    list_event_handlers,
    set_process_function,
    terminate_epoch_immediately,
)


def test_event_handlers_are_listed_in_order():
    engine = Engine(lambda engine, batch: batch)
    handlers = [lambda error: None, lambda error: None]
    assert list_event_handlers(engine, Events.EXCEPTION_RAISED) == []
    for handler in handlers:
        engine.add_event_handler(Events.EXCEPTION_RAISED, handler)
    assert list_event_handlers(engine, Events.EXCEPTION_RAISED) == handlers


def test_process_function_can_skip_batches_and_end_the_epoch():
    engine = Engine(lambda engine, batch: 10 * batch)
    process_batch = get_process_function(engine)

    def process_next_odd_batch(engine, batch):
        if batch % 2 == 0:
            batch = fetch_next_batch(engine)
        if batch is None:
            terminate_epoch_immediately()
        return process_batch(engine, batch)

    set_process_function(engine, process_next_odd_batch)
    events = []
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: events.append((engine.state.batch, engine.state.output))
    )
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: events.append("epoch"))
    engine.run(iter([1, 2, 3, 4]))
    assert events == [(1, 10), (3, 30), "epoch"]

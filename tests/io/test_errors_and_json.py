"""Root-cause extraction and JSON conversion."""

from collections import namedtuple

import numpy as np

from sigmadice.errors import InputError, describe_root_cause
from sigmadice.io.files import convert_to_json_value


def chain_errors(outer, inner):
    outer.__cause__ = inner
    return outer


def test_root_cause_is_the_first_line_of_the_innermost_error():
    error = chain_errors(RuntimeError("applying transform"), OSError("disk full\ntraceback"))
    assert describe_root_cause(error) == "disk full"
    assert describe_root_cause(error, include_type=True) == "OSError: disk full"
    assert describe_root_cause(MemoryError(), include_type=True) == "MemoryError"


def test_root_cause_search_stops_at_an_input_error():
    error = chain_errors(RuntimeError("applying transform"), chain_errors(InputError("a.png: truncated"), EOFError()))
    assert describe_root_cause(error, include_type=True) == "a.png: truncated"


def test_json_conversion_replaces_numpy_types_and_non_finite_numbers():
    interval = namedtuple("Interval", ["low", "high"])(np.float32(0.5), np.inf)
    converted = convert_to_json_value({"interval": interval, "values": (np.array([1.0, np.nan]), np.True_, "a", None)})
    assert converted == {"interval": {"low": 0.5, "high": None}, "values": [[1.0, None], True, "a", None]}
    assert type(converted["interval"]["low"]) is float

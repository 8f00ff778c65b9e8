"""The mixes (p, q) of patient and synthetic data that each scenario trains."""

import pytest

from sigmadice.errors import InputError
from sigmadice.stats.scenarios import SCENARIOS, get_scenario, list_scenario_mixes


def test_default_study_has_twelve_mixes():
    assert len({mix for scenario in SCENARIOS for mix in list_scenario_mixes(scenario, [25, 50, 75, 100])}) == 12


@pytest.mark.parametrize(
    ("scenario", "expected_mixes"),
    [("limited", [(25, 0)]), ("addition", [(100, 25), (100, 200)]), ("replacement", [(75, 25)])],
)
def test_listed_mixes_map_back_to_their_scenario(scenario, expected_mixes):
    assert list_scenario_mixes(scenario, [200, 25, 0]) == [(100, 0), *expected_mixes]
    assert {get_scenario(*mix) for mix in expected_mixes} == {scenario}


def test_unknown_scenario_error_suggests_the_closest_name():
    with pytest.raises(InputError, match="addition"):
        list_scenario_mixes("adition", [50])

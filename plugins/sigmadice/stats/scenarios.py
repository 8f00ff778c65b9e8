"""The scenarios of a study. A mix (p, q) is p % of the patient pool, plus as many synthetic images as q % of it."""

from collections.abc import Iterable
from typing import Literal

from sigmadice.errors import InputError, format_unknown_name_error

SCENARIOS = ("limited", "addition", "replacement")
BASELINE = (100, 0)
# The ways to train on a mix; see `bundle.sample_order`.
Strategy = Literal["joint", "balanced", "pretrain"]
DEFAULT_STRATEGY: Strategy = "joint"
PRETRAIN_STEP_FRACTION = 1 / 3
_PERCENT_TOLERANCE = 1e-6


def list_scenario_mixes(scenario: str, levels: Iterable[float]) -> list[tuple[float, float]]:
    """List the mixes of a scenario.

    Args:
        scenario: `limited` is (level, 0), `addition` is (100, level), and `replacement` is (100 - level, level).
        levels: percentages. Those above 100 apply only to `addition`.

    Returns:
        The distinct (p, q): the baseline first, then by ascending level. A mix with no data is omitted.

    Raises:
        InputError: if `scenario` is not in `SCENARIOS`.
    """
    if scenario not in SCENARIOS:
        raise InputError(format_unknown_name_error("scenario", scenario, SCENARIOS))
    mixes: list[tuple[float, float]] = [BASELINE]
    for level in sorted(levels):
        p, q = {"limited": (level, 0), "addition": (100, level), "replacement": (100 - level, level)}[scenario]
        if 0 <= p <= 100 and p + q > 0 and (p, q) not in mixes:
            mixes.append((p, q))
    return mixes


def get_scenario(p: float, q: float) -> str:
    """Get the scenario that a mix belongs to.

    Args:
        p: the patient data, in % of the patient pool.
        q: the synthetic data, in % of the patient pool.

    Returns:
        One of `SCENARIOS`, "baseline" or "other".
    """
    if (p, q) == BASELINE:
        return "baseline"
    if q == 0 and p < 100:
        return "limited"
    if p == 100:
        return "addition"
    return "replacement" if abs(p + q - 100) < _PERCENT_TOLERANCE else "other"

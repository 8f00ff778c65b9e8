"""Check the error rates of the default design, with its sequential rule, on simulated studies.

`python -m benchmarks.sequential` prints the table of docs/statistics.md. The scores are those of `benchmarks.coverage`.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.coverage import (
    MARGIN,
    SimulatedDesign,
    add_dice_gain,
    compute_true_endpoints,
    format_percent,
    print_markdown_table,
    simulate_study,
)
from sigmadice.stats.endpoints import EndpointComparison, compare_endpoint
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, SCENARIOS, list_scenario_mixes
from sigmadice.stats.scores import Mix
from sigmadice.stats.sequential import list_undecided_mixes, select_mixes_for_another_seed
from sigmadice.stats.trends import create_comparison_family
from sigmadice.stats.verdicts import compute_mix_verdicts
from sigmadice.study.settings import CROSS_VALIDATION_SEEDS, DEFAULT_FOLD_COUNT, DEFAULT_MAX_SEED_COUNT

DEFAULT_DESIGN = SimulatedDesign(
    image_count=100, split_count=DEFAULT_FOLD_COUNT, seed_count=DEFAULT_MAX_SEED_COUNT, is_full=True
)


@dataclass(frozen=True)
class SequentialResult:
    """The outcome of many simulated studies. Each figure but the last is a fraction of the studies.

    Attributes:
        coverage: the last mix's own interval for its difference contains the true value, when the study stops.
        simultaneous_coverage: so do the simultaneous intervals of all mixes, trends and strategies.
        false_claim_rate: a verdict or a trend is false, at the stop.
        verdict_rate: every scenario has a verdict.
        model_count: the mean number of models.
    """

    coverage: float
    simultaneous_coverage: float
    false_claim_rate: float
    verdict_rate: float
    model_count: float


def list_mixes(mix_count: int) -> list[Mix]:
    """List the first `mix_count` mixes of a study with the default levels, beginning with the scenario `addition`."""
    scenarios = sorted(SCENARIOS, key=lambda scenario: scenario != "addition")
    pairs = dict.fromkeys(pair for scenario in scenarios for pair in list_scenario_mixes(scenario, (25, 50, 75, 100)))
    return [Mix(p, q, "synthetic", DEFAULT_STRATEGY) if q else Mix(p, q) for p, q in pairs][:mix_count]


def run_sequential_study(design: SimulatedDesign, rng: np.random.Generator) -> tuple[EndpointComparison, int]:
    """Simulate all seeds of a study, and reveal them as the sequential rule asks.

    Args:
        design: its `seed_count` is the study's `max_seeds`.
        rng: the source of randomness.

    Returns:
        The comparison of mean Dice at the last look, and the number of models by then.
    """
    mixes = list_mixes(design.mix_count)
    first_seed_count = len(CROSS_VALIDATION_SEEDS)
    family = create_comparison_family(mixes, range(first_seed_count, design.seed_count + 1))
    scores, layout = simulate_study(design, rng)
    row_seeds = layout.model_to_seed[layout.row_to_model]
    seed_counts = np.full(len(mixes), first_seed_count)
    while True:
        rows = np.flatnonzero(row_seeds < seed_counts[0])
        dice = np.where(row_seeds < seed_counts[:, None], scores["dice"], np.nan)[:, rows]
        comparison = compare_endpoint("dice_mean", dice, layout.select_rows(rows), family)
        selected = select_mixes_for_another_seed(mixes, comparison, MARGIN, design.seed_count)
        if not selected:
            return comparison, seed_counts.sum() * design.split_count
        seed_counts[selected] += 1
        seed_counts[0] = seed_counts.max()


def measure_sequential_rule(design: SimulatedDesign, study_count: int, seed: int = 0) -> SequentialResult:
    """Simulate studies, and compare what each says at its last look with the true values.

    Args:
        design: the design to simulate. Only its last mix may differ from the baseline.
        study_count: the number of studies.
        seed: seeds the simulation.

    Returns:
        The error rates.
    """
    rng = np.random.default_rng(seed)
    mixes = list_mixes(design.mix_count)
    true_differences = np.zeros(len(mixes))
    true_differences[-1] = np.diff(compute_true_endpoints(design)["dice_mean"])[0]
    true_contrasts = [weights @ true_differences for weights in create_comparison_family(mixes, ()).contrasts]
    true_values = np.array([*true_differences[1:], *true_contrasts])
    outcomes = []
    for _ in range(study_count):
        dice, model_count = run_sequential_study(design, rng)
        _, low, high = np.vstack([dice.adjusted[1:], dice.contrasts]).T
        is_equivalent = np.array(compute_mix_verdicts(dice, MARGIN)) == "equivalent"
        is_claim = np.append(~is_equivalent[1:], np.ones(len(true_contrasts), bool))
        has_false_sign = is_claim & (((low > 0) & (true_values <= 0)) | ((high < 0) & (true_values >= 0)))
        has_false_equivalence = is_equivalent & (np.abs(true_differences) >= MARGIN)
        outcomes.append(
            [
                dice.difference[-1, 1] <= true_differences[-1] <= dice.difference[-1, 2],
                ((low <= true_values) & (true_values <= high)).all(),
                has_false_sign.any() or has_false_equivalence.any(),
                not list_undecided_mixes(mixes, dice, MARGIN),
                model_count,
            ]
        )
    return SequentialResult(*np.mean(outcomes, axis=0))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequential", description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="the number of simulated studies per row")
    study_count = parser.parse_args().studies
    default = DEFAULT_DESIGN
    large = replace(default, image_count=400, seed_sd=0.02, split_sd=0.01)
    designs = {
        "100 test images a fold": default,
        "15 test images a fold": replace(default, image_count=15),
        "400 test images a fold, steady training": large,
        "that, with a true gain of 0.021 in one mix": add_dice_gain(large, 0.021),
        "an external test set of 100 images": replace(default, shares_patients=True),
        "seeds vary three times as much": replace(default, seed_sd=0.15),
        "folds vary four times as much": replace(default, split_sd=0.1),
        "3 of the 12 mixes vary three times as much": replace(default, unstable_mix_count=3),
        "5 mixes": replace(default, mix_count=5),
        "2 mixes": replace(default, mix_count=2),
        "5 mixes, `max_seeds: 10`": replace(default, mix_count=5, seed_count=10),
    }
    rows = []
    for title, design in designs.items():
        result = measure_sequential_rule(design, study_count)
        rates = [result.coverage, result.simultaneous_coverage, result.false_claim_rate]
        rows.append([title, *map(format_percent, rates), f"{result.model_count:.0f}"])
    print_markdown_table(["design", "coverage", "of all at once", "false claims", "models"], rows)


if __name__ == "__main__":
    main()

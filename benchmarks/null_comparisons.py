"""Count false claims between real trainings that differ only in their seeds.

`python -m benchmarks.null_comparisons STUDY...` reads finished studies with two seeds in every split. It takes one seed
of a mix for the baseline and the other for a second mix, in every way of assigning the two within each split. Any
verdict of `better` or `worse` between these is false. The assignments of one mix reuse its models, so they are not
independent; the number of mixes is.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from sigmadice.report.study.directory import read_stored_study
from sigmadice.stats.endpoints import compare_endpoint
from sigmadice.stats.scores import StudyScores


def iterate_claim_rates(scores: StudyScores) -> Iterator[float]:
    """Compare each mix's first two seeds with each other.

    Args:
        scores: a study's test scores, in which both seeds scored the same cases.

    Yields:
        For each mix, the fraction of the assignments whose interval excludes 0.
    """
    first_rows, second_rows = (np.flatnonzero(scores.rows["seed"] == seed) for seed in (0, 1))
    layout = scores.layout.select_rows(first_rows)
    splits = scores.rows["split"].to_numpy()[first_rows]
    # Swapping the seeds in all splits only changes the sign, so the first split is never swapped.
    assignments = [np.array([False, *swaps])[splits] for swaps in product((False, True), repeat=splits.max())]
    for dice in scores.values["dice"]:
        pair = np.stack([dice[first_rows], dice[second_rows]])
        intervals = [
            compare_endpoint("dice_mean", np.where(is_swapped, pair[::-1], pair), layout).adjusted[1]
            for is_swapped in assignments
        ]
        yield float(np.mean([low > 0 or high < 0 for _, low, high in intervals]))


def main() -> None:
    """Print the rate of false claims on the test set that each study's report leads with."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.null_comparisons", description=__doc__)
    parser.add_argument("studies", type=Path, nargs="+")
    rates = []
    for directory in parser.parse_args().studies:
        results = read_stored_study(directory).results
        rates += iterate_claim_rates(results.compute_test_scores())
    print(f"{len(rates)} mixes; false claims: {100 * np.mean(rates):.1f} %")


if __name__ == "__main__":
    main()

"""Risk-coverage curves with missing and tied confidence scores."""

from itertools import permutations

import numpy as np
import pytest

from sigmadice.stats.ranking import compute_aurc, compute_risk_coverage


def test_nan_confidence_is_included_and_ranks_last():
    coverage, risk = compute_risk_coverage([0.2, np.nan, 0.9, -np.inf], [0.4, 1.0, 0.0, 0.2])
    assert coverage == pytest.approx([0.25, 0.5, 0.75, 1])
    assert risk == pytest.approx([0, 0.2, 0.2, 0.4])


@pytest.mark.parametrize("tied_confidence", [0.5, np.nan])
def test_ties_give_the_mean_aurc_over_permutations(tied_confidence):
    risk = [0.3, 0.1, 0.9, 0.4]
    permutation_areas = [compute_aurc([9, *permutation], risk) for permutation in permutations(range(3))]
    assert compute_aurc([9, *[tied_confidence] * 3], risk) == pytest.approx(np.mean(permutation_areas))

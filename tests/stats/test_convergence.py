"""The detection of models that were still improving when their training stopped."""

import numpy as np
import pytest

from sigmadice.stats.convergence import compute_late_gain

STEPS = np.arange(1, 11) * 30
MARGIN = 0.02


def test_linear_rise_is_still_improving():
    assert compute_late_gain(STEPS, STEPS / 1000, MARGIN) == pytest.approx((0.1, 1))


@pytest.mark.parametrize("plateau", [[0.6, 0.6, 0.6, 0.6], [0.55, 0.65, 0.55, 0.65]], ids=["constant", "noisy"])
def test_plateau_is_not_still_improving(plateau):
    dice = np.concatenate([np.linspace(0, 0.6, 6), plateau])
    _, still_improving = compute_late_gain(STEPS, dice, MARGIN)
    assert still_improving == 0


def test_two_validations_give_nan():
    assert np.isnan(compute_late_gain(STEPS[:2], STEPS[:2] / 1000, MARGIN)).all()

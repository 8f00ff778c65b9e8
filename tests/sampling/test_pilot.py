"""The `fast` mode: skipping of confident windows, and early stopping."""

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

import sigmadice
from sigmadice.measures.overlap import compute_agreement, compute_agreement_standard_error
from sigmadice.sampling import passes, prediction

UNCERTAIN_INTENSITY = 1
FOREGROUND_INTENSITY = 3


class WindowCountingNetwork(nn.Module):
    """Is confident at the intensities 0 and `FOREGROUND_INTENSITY`, and counts the all-zero windows it receives."""

    zero_window_count = 0  # On the class, because sampling runs a copy.

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.3)

    def forward(self, windows):
        if windows.max() == 0:
            WindowCountingNetwork.zero_window_count += len(windows)
        return 10 * (windows - 1.1) + 2 * self.dropout(windows)


def estimate_in_windows(image, fast, window_batch_size=1):
    inferer = SlidingWindowInferer(16, window_batch_size, overlap=0)
    return sigmadice.estimate(WindowCountingNetwork(), image, passes=20, inferer=inferer, fast=fast)


@pytest.fixture
def image():
    """Six windows: one uncertain, one with confident foreground, and four of zeros."""
    image = torch.zeros(1, 1, 32, 48)
    image[..., 3:13, 19:29] = UNCERTAIN_INTENSITY
    image[..., 20:30, 2:12] = FOREGROUND_INTENSITY
    return image


@pytest.mark.parametrize("window_batch_size", [1, 4])
@pytest.mark.parametrize("group_size", [1, 3, 20])
def test_uncertain_windows_have_the_draws_of_the_full_run(image, window_batch_size, group_size, monkeypatch):
    monkeypatch.setattr(prediction, "EARLY_STOP_STANDARD_ERROR", -1)
    monkeypatch.setattr(passes, "GROUP_LIMITS", [(group_size, 2**30)])
    expected = estimate_in_windows(image, fast=False)
    actual = estimate_in_windows(image, fast=True, window_batch_size=window_batch_size)
    torch.testing.assert_close((actual.mean, actual.variance), (expected.mean, expected.variance), atol=1e-5, rtol=0)
    assert actual.rows[0]["agreement"] == expected.rows[0]["agreement"] < 0.95


def test_confident_window_gets_two_passes(image):
    WindowCountingNetwork.zero_window_count = 0
    estimate_in_windows(image, fast=True)
    assert WindowCountingNetwork.zero_window_count == 4 * 2


def test_only_a_converged_case_stops_early(image):
    single_pixel_image = torch.zeros_like(image)
    single_pixel_image[..., 5, 5] = UNCERTAIN_INTENSITY
    assert estimate_in_windows(image, fast=True).predictions[0].accumulator.pass_count == 8
    assert estimate_in_windows(single_pixel_image, fast=True).predictions[0].accumulator.pass_count == 20


def test_standard_error_of_agreement_equals_its_standard_deviation_over_repeats():
    masks = (np.random.default_rng(0).random((300, 8, 30)) < 0.6).astype(int)  # (repeat, draw, voxel)
    overlaps_by_repeat = masks @ masks.transpose(0, 2, 1)
    standard_errors = np.array([compute_agreement_standard_error(overlaps) for overlaps in overlaps_by_repeat])
    expected = np.std([compute_agreement(overlaps) for overlaps in overlaps_by_repeat])
    assert np.sqrt((standard_errors**2).mean()) == pytest.approx(expected, rel=0.2)

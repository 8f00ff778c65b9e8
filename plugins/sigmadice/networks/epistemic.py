"""The default preset's epistemic uncertainty: a posterior over weights, and a gain for novel images."""

import math
from collections.abc import Sequence

import torch
from torch import nn

PRIOR_STD = 0.4
INITIAL_STD = 0.1
# Adam moves a parameter by about the learning rate per step, too slowly for a logarithm in a short training.
LOG_RATIO_SCALE = 5.0
# The fraction of in-distribution images that get a gain of 1.
IN_DISTRIBUTION_FRACTION = 0.9
MAX_NOVELTY_GAIN = 6.0
STATISTICS_PER_CHANNEL = 3
FOLD_COUNT = 5
CANDIDATE_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
EPSILON = 1e-6


class WeightPosterior(nn.Module):
    """The posterior standard deviation of a random weight on each channel, learnt by variational inference.

    A segmentation loss alone would drive it to zero; the loss adds `compute_kl_divergence` to prevent that.

    Args:
        channels: the channel count.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.log_ratio = nn.Parameter(torch.full((channels,), math.log(INITIAL_STD / PRIOR_STD) / LOG_RATIO_SCALE))
        # TorchScript cannot read module constants.
        self.prior_std = PRIOR_STD
        self.log_ratio_scale = LOG_RATIO_SCALE

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Compute the standard deviations.

        Args:
            x: features of (batch, channel, *spatial). Only their shape is used.

        Returns:
            (batch, channel, 1, ...).
        """
        std = self.prior_std * (self.log_ratio_scale * self.log_ratio).exp()
        return std.expand(len(x), -1).reshape([len(x), -1] + [1] * (x.ndim - 2))

    def compute_kl_divergence(self) -> torch.Tensor:
        """Compute the KL divergence from the prior.

        Returns:
            A scalar in nats: the sum of (r - 1 - log r) / 2, for variance ratios r.
        """
        log_variance_ratio = 2 * self.log_ratio_scale * self.log_ratio
        return (log_variance_ratio.exp() - 1 - log_variance_ratio).sum() / 2


class NoveltyGain(nn.Module):
    """A gain on the diffusion: 1 for an image like the training images, and up to `MAX_NOVELTY_GAIN` for others.

    The gain is m cubed, where m is the squared Mahalanobis distance of the image's feature statistics, divided by its
    `IN_DISTRIBUTION_FRACTION` quantile on training images. Before `fit` it is 1.

    Args:
        channels: the total channel count of the feature maps.
    """

    centre: torch.Tensor
    whitening: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        statistic_count = STATISTICS_PER_CHANNEL * channels
        self.register_buffer("centre", torch.zeros(statistic_count))
        self.register_buffer("whitening", torch.zeros(statistic_count, statistic_count))
        self.max_gain = MAX_NOVELTY_GAIN

    def forward(self, feature_maps: list[torch.Tensor]) -> torch.Tensor:
        """Compute each image's gain.

        Args:
            feature_maps: each (batch, channel, *spatial).

        Returns:
            (batch, 1, 1, ...).
        """
        deviations = self.compute_feature_statistics(feature_maps) - self.centre
        # A product and a sum, because mixed precision would run a matrix product in 16 bits.
        squared_distance = (deviations[:, :, None] * self.whitening).sum(1).square().sum(1)
        return squared_distance.pow(3).clamp(1, self.max_gain).reshape([-1] + [1] * (feature_maps[0].ndim - 1))

    def compute_feature_statistics(self, feature_maps: list[torch.Tensor]) -> torch.Tensor:
        """Compute each channel's mean, and the logarithms of its mean absolute first and second differences.

        Args:
            feature_maps: each (batch, channel, *spatial).

        Returns:
            (batch, 3 * channels).
        """
        statistics = []
        for feature_map in feature_maps:
            x = feature_map.float()
            axes = list(range(2, x.ndim))
            statistics.append(x.mean(axes))
            for order in (1, 2):
                total_variation = torch.stack([x.diff(order, axis).abs().sum(axes) for axis in axes]).sum(0)
                statistics.append((total_variation / x[0, 0].numel() + 1e-3).log())
        return torch.cat(statistics, 1)

    def fit(self, batch_statistics: Sequence[torch.Tensor]) -> None:
        """Fit the mean and the covariance. With too few images, or constant statistics, the gain stays 1.

        The ridge and the distance quantile are cross-validated, since in-sample distances are too small.

        Args:
            batch_statistics: `compute_feature_statistics` of each batch of training images.
        """
        statistics = torch.cat(list(batch_statistics)).double().cpu()
        if len(statistics) < 2 * FOLD_COUNT:
            return
        results = {ridge: _cross_validate_ridge(statistics, ridge) for ridge in CANDIDATE_RIDGES}
        best_ridge = min(results, key=lambda ridge: results[ridge][0])
        _, squared_distances = results[best_ridge]
        quantile = squared_distances.quantile(IN_DISTRIBUTION_FRACTION)
        if quantile > EPSILON:
            self.centre.copy_(statistics.mean(0))
            self.whitening.copy_(_compute_whitening_matrix(statistics, best_ridge) / quantile.sqrt())


def _compute_whitening_matrix(statistics: torch.Tensor, ridge: float) -> torch.Tensor:
    covariance = statistics.T.cov()
    return torch.linalg.cholesky(torch.linalg.inv(covariance + (ridge * covariance.diag() + EPSILON).diag()))


def _cross_validate_ridge(statistics: torch.Tensor, ridge: float) -> tuple[float, torch.Tensor]:
    """Return a robust negative log-likelihood, and each row's held-out squared distance. A fold is adjacent rows."""
    row_folds = torch.arange(len(statistics)) * FOLD_COUNT // len(statistics)
    negative_log_likelihood = 0.0
    squared_distances = []
    for fold in range(FOLD_COUNT):
        training_rows = statistics[row_folds != fold]
        whitening = _compute_whitening_matrix(training_rows, ridge)
        fold_distances = ((statistics[row_folds == fold] - training_rows.mean(0)) @ whitening).square().sum(1)
        squared_distances.append(fold_distances)
        negative_log_likelihood += float(fold_distances.median() / 2 - whitening.diag().log().sum())
    return negative_log_likelihood, torch.cat(squared_distances)

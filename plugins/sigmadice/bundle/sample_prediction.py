"""Predictions for whole samples of the training data, on the plan's grid, from which a finished training is judged."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.samples import Sample
from sigmadice.estimation import Estimator
from sigmadice.inferers import PatchInferer
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.self_sampling import SelfSampling

# As many samples are predicted as have this many voxels together, within `SAMPLE_COUNT_RANGE`.
VOXEL_BUDGET = 2**23
SAMPLE_COUNT_RANGE = (8, 128)
SDE_PASS_COUNT = 2


class SamplePredictor:
    """Runs a trained network on the samples of its data.

    Args:
        network: the trained network, which is put in evaluation mode.
        data: its training data.

    Attributes:
        sample_count: the number of samples on which a class should be scored, which is lower for larger images.
    """

    def __init__(self, network: nn.Module, data: TrainingData) -> None:
        self.network = network.eval()
        self.data = data
        voxel_count = np.median([math.prod(sample.shape) for sample in data.parts.train])
        self.sample_count = int(np.clip(VOXEL_BUDGET // voxel_count, *SAMPLE_COUNT_RANGE))
        self._inferer = PatchInferer(data.plan)
        self._estimator = Estimator("sde", SDE_PASS_COUNT, activation=data.plan.activation)

    @torch.no_grad()
    def predict_probabilities(self, sample: Sample) -> torch.Tensor:
        """Predict one sample.

        Args:
            sample: a training or validation sample.

        Returns:
            Probabilities on the CPU, (channel, *spatial).
        """
        device = next(self.network.parameters()).device
        images = torch.tensor(self.data.sample_cache[sample].image, device=device)[None]
        if isinstance(self.network, SelfSampling):  # The mean of its data draws is far from its noiseless output.
            return self._estimator(self.network, images, self._inferer).mean[0].cpu()
        decoder = self._create_decoder(self.data.plan.threshold)
        return decoder.compute_probabilities(self._inferer(images, self.network).float())[0].cpu()

    def compute_class_masks(self, probabilities: torch.Tensor, threshold: float | None) -> np.ndarray:
        """Convert probabilities to masks, without any component filter.

        Args:
            probabilities: (channel, *spatial).
            threshold: that of a sigmoid, or None for an argmax.

        Returns:
            Booleans, (class, *spatial), in the order of the plan's classes.
        """
        decoder = self._create_decoder(threshold)
        masks = decoder.compute_masks(probabilities[None])
        return np.concatenate([output_class.extract_from_masks(masks) for output_class in decoder.classes])

    def _create_decoder(self, threshold: float | None) -> OutputDecoder:
        return OutputDecoder.from_channel_count(self.data.plan.out_channels, self.data.plan.activation, threshold)


def shuffle_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Permute samples, so that the first few are a random subset that does not depend on the training's seed.

    Args:
        samples: any samples.

    Returns:
        The same samples.
    """
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]

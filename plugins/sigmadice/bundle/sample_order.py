"""Which sample fills each position of each training batch.

The mixes of one split and seed get the same patient sample at the same position wherever they can. With the same
augmentation and dropout too, their difference then has less noise than that of independent trainings.
"""

import math
from collections.abc import Sequence

import numpy as np

from sigmadice.data.samples import Sample
from sigmadice.data.splits import TrainingMix
from sigmadice.stats.scenarios import PRETRAIN_STEP_FRACTION


def create_sample_order(
    pool: Sequence[Sample], mix: TrainingMix, strategy: str, shape: tuple[int, int], seed: Sequence[int]
) -> np.ndarray:
    """Assign the samples of a mix to the batches of a whole training.

    Args:
        pool: the patient training pool, of which `mix.patient` is a subset.
        mix: the samples to train on. All patient samples are equally likely, as are all synthetic ones.
        strategy: "joint" draws the two kinds in proportion to their counts. "balanced" fills half of each batch with
            each kind. "pretrain" has only synthetic samples in the first `PRETRAIN_STEP_FRACTION` of the steps, and
            only patient samples after them. It has no effect on a mix of one kind.
        shape: (step count, batch size).
        seed: seeds the order.

    Returns:
        Indices into `mix.patient + mix.synthetic`, of shape `shape`.
    """
    pool_rng, patient_rng, synthetic_rng, position_rng = np.random.default_rng(seed).spawn(4)
    index_by_sample = {id(sample): index for index, sample in enumerate(mix.patient)}
    pool_to_mix = np.array([index_by_sample.get(id(sample), -1) for sample in pool])
    order = pool_to_mix[_shuffle_epochs(len(pool), math.prod(shape), pool_rng)].reshape(shape)
    # Synthetic samples first take the positions whose pool sample is not in the mix.
    priorities = position_rng.random(shape) + (order >= 0)
    is_synthetic = _select_synthetic_positions(priorities, mix, strategy)
    is_vacant = (order < 0) & ~is_synthetic
    order[is_vacant] = _shuffle_epochs(len(mix.patient), is_vacant.sum(), patient_rng)
    order[is_synthetic] = len(mix.patient) + _shuffle_epochs(len(mix.synthetic), is_synthetic.sum(), synthetic_rng)
    return order


def _shuffle_epochs(sample_count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return the first `length` indices of successive permutations of `range(sample_count)`."""
    epoch_count = math.ceil(length / max(sample_count, 1))
    return rng.permuted(np.tile(np.arange(sample_count), (epoch_count, 1)), axis=1).ravel()[:length]


def _select_synthetic_positions(priorities: np.ndarray, mix: TrainingMix, strategy: str) -> np.ndarray:
    """Return a mask in the shape of `priorities`, (step, batch), in which lower priorities are selected first."""
    step_count, batch_size = priorities.shape
    steps = np.arange(step_count)[:, None]
    if not mix.patient or not mix.synthetic:
        return np.full(priorities.shape, not mix.patient)
    if strategy == "pretrain":
        return np.broadcast_to(steps < round(PRETRAIN_STEP_FRACTION * step_count), priorities.shape)
    if strategy == "balanced":
        # With an odd batch size, the two kinds get the remaining position in turn.
        return priorities.argsort(axis=1).argsort(axis=1) < (batch_size + steps % 2) // 2
    return priorities <= np.quantile(priorities, len(mix.synthetic) / (len(mix.patient) + len(mix.synthetic)))

"""The sample size that a study needs to detect a given gain in Dice."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

from scipy import special

from sigmadice.stats.contrasts import MIN_PATIENT_COUNT, MeanEstimate, compute_t_quantile

# The gain in Dice for which a sample size is always reported.
REFERENCE_GAIN = 0.05
MAX_SPLIT_COUNT = 100
_MIN_SPLIT_COUNT = 3
_CANDIDATE_SEED_COUNTS = (3, 5, 10)
# The variances come from a small study, so planning for 95 % power is needed to achieve 80 %.
_PLANNED_POWER = 0.95
# Where half of the variance comes from the splits, Satterthwaite's formula gives four times their degrees of freedom.
_MAX_DF_MULTIPLE = 4


@dataclass(frozen=True)
class SampleSize:
    """The size of a study that trains every seed in every split. The field names are keys of summary.json.

    Attributes:
        test_patients: the number of distinct test patients over all splits.
        splits: the number of splits.
        seeds: the number of seeds per split.
    """

    test_patients: int
    splits: int
    seeds: int


def compute_required_sample_size(
    gain: float, differences: MeanEstimate, mix_indices: Sequence[int]
) -> SampleSize | None:
    """Compute the size at which a study detects a true `gain` in the mix with the largest variance.

    With N patients, K splits and R seeds, a difference from the baseline must have

        (patient + patient_by_seed / R) / N + (split + seed / R) / K  <=  (gain / (t + z))^2

    where t is Bonferroni's critical value, and z the normal quantile of the planned power. K and R give the fewest
    models for which the second term is at most half of the right side. N then follows.

    Args:
        gain: the true difference in mean Dice.
        differences: the pilot study's differences from the baseline, with one series per mix.
        mix_indices: the mixes to plan for.

    Returns:
        A size no smaller than the pilot study's, or None if `MAX_SPLIT_COUNT` splits are too few.
    """
    moments = differences.moments
    comparison_count = len(differences.variance) - 1
    mix_index = max(mix_indices, key=lambda index: differences.variance[index])
    seed_weight = moments.seed_weight[mix_index]
    pilot_split_count = int(moments.split_count[mix_index])
    pilot_patient_count = int(moments.patient_count[mix_index])
    pilot_seed_count = round(1 / seed_weight)

    # One patient's variance has a part that averages out over seeds, and a part that does not.
    total_patient_variance = moments.patient_variance[mix_index] * pilot_patient_count
    patient_by_seed_variance = min(
        moments.between_seeds.from_patients[mix_index] * pilot_patient_count / pilot_split_count,
        total_patient_variance / seed_weight,
    )
    patient_variance = total_patient_variance - patient_by_seed_variance * seed_weight
    split_variance = differences.training.split[mix_index]
    seed_variance = differences.training.seed[mix_index]

    split_counts = range(max(pilot_split_count, _MIN_SPLIT_COUNT), max(pilot_split_count, MAX_SPLIT_COUNT) + 1)
    seed_counts = {max(count, pilot_seed_count) for count in _CANDIDATE_SEED_COUNTS}
    # By the number of models, and then by the number of splits.
    designs = sorted(product(split_counts, seed_counts), key=lambda design: (design[0] * design[1], design[0]))
    for split_count, seed_count in designs:
        training_variance = (split_variance + seed_variance / seed_count) / split_count
        df = (split_count - 1) * min(comparison_count, _MAX_DF_MULTIPLE)
        max_variance = (gain / (compute_t_quantile(df, comparison_count) + special.ndtri(_PLANNED_POWER))) ** 2
        if training_variance <= max_variance / 2:
            variance_per_patient = patient_variance + patient_by_seed_variance / seed_count
            patient_count = ceil(variance_per_patient / (max_variance - training_variance))
            return SampleSize(max(patient_count, pilot_patient_count, MIN_PATIENT_COUNT), split_count, seed_count)
    return None

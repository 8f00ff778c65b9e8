"""Check a study report's intervals, verdicts and sample sizes on simulated studies whose true values are known.

`python -m benchmarks.coverage` prints the tables of docs/statistics.md.

Each test image has a latent *difficulty* under each model: a sum of Gaussian effects of the patient, the image, the
mix, the split and the seed. Its Dice is a logistic function of that difficulty, or 0 above a threshold (a miss).
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from scipy.special import expit, ndtri

from sigmadice.measures.endpoints import SCORE_BY_ENDPOINT
from sigmadice.stats.endpoints import EndpointComparison, compare_endpoint
from sigmadice.stats.layout import StudyLayout
from sigmadice.stats.power import REFERENCE_GAIN, compute_required_sample_size
from sigmadice.stats.verdicts import compute_mix_verdicts

MARGIN = 0.02
ENDPOINT_TITLES = {
    "dice_mean": "mean Dice",
    "sigma_data": "σ over cases",
    "sigma_case": "σ over passes",
    "miss_rate": "miss rate",
}
IMAGES_PER_PATIENT = (1, 2, 3, 4)
IMAGES_PER_PATIENT_PROBABILITIES = (0.4, 0.45, 0.1, 0.05)
# Standard deviations of the effects on difficulty. Their variances sum to about 1.
PATIENT_SD = 0.7
IMAGE_SD = 0.6
PATIENT_BY_MIX_SD = 0.2
IMAGE_BY_MODEL_SD = 0.33
MISS_THRESHOLD = ndtri(0.92)  # about 8 % of the images are missed
SIGMA_NOISE_SD = 0.6  # on the logit of sigma_dice
UNSTABLE_SD_MULTIPLE = 3


@dataclass(frozen=True)
class SimulatedDesign:
    """A study's design and its sources of variation. On the difficulty scale, 0.05 is about 0.01 Dice.

    Attributes:
        image_count: the number of test images per split.
        mix_count: the number of mixes, including the baseline.
        split_count: the number of splits.
        seed_count: the number of seeds in the first split.
        is_full: whether the other splits have all seeds too (the `full` design), or only one (`paper`).
        shares_patients: whether all splits have the same test patients.
        seed_sd: the standard deviation of a seed's effect on difficulty.
        split_sd: the standard deviation of a split's effect on difficulty.
        unstable_mix_count: this many mixes, the last ones, have `UNSTABLE_SD_MULTIPLE` times those deviations.
        effect_size: subtracted from the last mix's difficulty.
        patient_count: the number of test patients per split; overrides `image_count`.
    """

    image_count: int = 26
    mix_count: int = 12
    split_count: int = 3
    seed_count: int = 3
    is_full: bool = False
    shares_patients: bool = False
    seed_sd: float = 0.05
    split_sd: float = 0.025
    unstable_mix_count: int = 0
    effect_size: float = 0.0
    patient_count: int | None = None


@dataclass(frozen=True)
class IntervalCoverage:
    """How one confidence interval behaves over many simulated studies.

    Attributes:
        coverage: the fraction of the intervals that contain the true value.
        relative_width: their mean width, divided by the central 95 % range of the estimates.
        reported_fraction: the fraction of the studies that have enough patients for the interval.
    """

    coverage: float
    relative_width: float
    reported_fraction: float


@dataclass(frozen=True)
class CoverageResult:
    """The outcome of many simulated studies of one design.

    Attributes:
        claim_rate: the fraction of the studies that call any mix better or worse.
        intervals: the last mix's intervals, by "<endpoint>" and "<endpoint> difference", if any study reports them.
    """

    claim_rate: float
    intervals: dict[str, IntervalCoverage]


def _compute_dice(difficulty: np.ndarray) -> np.ndarray:
    return np.where(difficulty > MISS_THRESHOLD, 0, expit(1.1 - 0.9 * difficulty))


def _compute_sigma_dice(difficulty: np.ndarray, standard_noise: np.ndarray) -> np.ndarray:
    return 0.35 * expit(difficulty - 1.5 + SIGMA_NOISE_SD * standard_noise)


def simulate_study(design: SimulatedDesign, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], StudyLayout]:
    """Draw one study.

    Args:
        design: the design to simulate.
        rng: the source of randomness.

    Returns:
        `dice`, `missed` and `sigma_dice`, each of shape (mixes, rows), and the layout of the rows.
    """
    mix_count = design.mix_count
    # Without a patient_count, one patient per image is drawn, and the surplus images are dropped.
    patient_count = design.patient_count or design.image_count
    is_unstable = np.arange(mix_count) >= mix_count - design.unstable_mix_count
    sd_multiples = np.where(is_unstable, UNSTABLE_SD_MULTIPLE, 1)[:, None]
    split_codes = []
    seed_codes = []
    patient_codes = []
    model_difficulties = []
    for split in range(design.split_count):
        if split == 0 or not design.shares_patients:
            image_counts = rng.choice(IMAGES_PER_PATIENT, patient_count, p=IMAGES_PER_PATIENT_PROBABILITIES)
            image_to_patient = np.arange(patient_count).repeat(image_counts)
            if not design.patient_count:
                image_to_patient = image_to_patient[: design.image_count]
            patient_effects = PATIENT_SD * rng.normal(size=patient_count)[image_to_patient]
            image_effects = patient_effects + IMAGE_SD * rng.normal(size=len(image_to_patient))
            first_patient_code = split * patient_count
        mix_effects = PATIENT_BY_MIX_SD * rng.normal(size=(mix_count, patient_count))[:, image_to_patient]
        # A split has one effect that all mixes share, and one for each mix.
        split_effects = design.split_sd * (rng.normal() + sd_multiples * rng.normal(size=(mix_count, 1)))
        for seed in range(design.seed_count if design.is_full or split == 0 else 1):
            model_effects = split_effects + design.seed_sd * sd_multiples * rng.normal(size=(mix_count, 1))
            residuals = IMAGE_BY_MODEL_SD * rng.normal(size=mix_effects.shape)
            model_difficulties.append(image_effects + mix_effects + residuals + model_effects)
            split_codes.append(np.full(len(image_to_patient), split))
            seed_codes.append(np.full(len(image_to_patient), seed))
            patient_codes.append(first_patient_code + image_to_patient)
    difficulty = np.concatenate(model_difficulties, axis=1)
    difficulty[-1] -= design.effect_size
    scores = {
        "dice": _compute_dice(difficulty),
        "missed": (difficulty > MISS_THRESHOLD).astype(float),
        "sigma_dice": _compute_sigma_dice(difficulty, rng.normal(size=difficulty.shape)),
    }
    return scores, StudyLayout.from_codes(*map(np.concatenate, (split_codes, seed_codes, patient_codes)))


def compute_true_endpoints(design: SimulatedDesign) -> dict[str, np.ndarray]:
    """Compute the values that the simulated studies estimate, by numerical integration.

    Args:
        design: the simulated design.

    Returns:
        Each endpoint's value for the baseline and for the last mix, of shape (2,).
    """
    baseline = _integrate_endpoints(design, sd_multiple=1, effect_size=0)
    last_sd_multiple = UNSTABLE_SD_MULTIPLE if design.unstable_mix_count else 1
    last_mix = _integrate_endpoints(design, last_sd_multiple, design.effect_size)
    return {endpoint: np.array([baseline[endpoint], last_mix[endpoint]]) for endpoint in ENDPOINT_TITLES}


def _integrate_endpoints(design: SimulatedDesign, sd_multiple: float, effect_size: float) -> dict[str, float]:
    """Integrate one mix's endpoints over its Gaussian distribution of difficulty."""
    training_variance = design.split_sd**2 * (1 + sd_multiple**2) + (design.seed_sd * sd_multiple) ** 2
    variance = PATIENT_SD**2 + IMAGE_SD**2 + PATIENT_BY_MIX_SD**2 + IMAGE_BY_MODEL_SD**2 + training_variance
    # Dice is discontinuous at the miss threshold, so each side of it gets its own Gauss-Legendre rule.
    nodes, node_weights = np.polynomial.legendre.leggauss(200)
    half_range = 5
    difficulty = MISS_THRESHOLD + half_range * np.concatenate([nodes - 1, nodes + 1])
    centred_difficulty = difficulty + effect_size
    weights = np.tile(node_weights, 2) * np.exp(-0.5 * centred_difficulty**2 / variance)
    weights /= weights.sum()

    dice = _compute_dice(difficulty)
    dice_mean = weights @ dice
    # sigma_data is within one model, so the variance of the models' mean Dice is subtracted, to first order.
    dice_slope = weights @ (dice * centred_difficulty) / variance
    between_model_variance = training_variance * dice_slope**2
    noise_nodes, noise_weights = np.polynomial.hermite_e.hermegauss(20)
    sigma_dice = _compute_sigma_dice(difficulty[:, None], noise_nodes) @ noise_weights / noise_weights.sum()
    return {
        "dice_mean": dice_mean,
        "sigma_data": np.sqrt(weights @ dice**2 - dice_mean**2 - between_model_variance),
        "sigma_case": weights @ sigma_dice,
        "miss_rate": weights @ (difficulty > MISS_THRESHOLD),
    }


def add_dice_gain(design: SimulatedDesign, gain: float) -> SimulatedDesign:
    """Give the last mix a true gain in mean Dice over the baseline.

    Args:
        design: the simulated design.
        gain: the difference in mean Dice, up to about 0.1.

    Returns:
        A copy of `design` with the `effect_size` that has this gain.
    """
    effect_sizes = np.linspace(0, 0.6, 13)
    gains = []
    for effect_size in effect_sizes:
        baseline, last_mix = compute_true_endpoints(replace(design, effect_size=effect_size))["dice_mean"]
        gains.append(last_mix - baseline)
    return replace(design, effect_size=float(np.interp(gain, gains, effect_sizes)))


def measure_coverage(
    design: SimulatedDesign, study_count: int, endpoints: tuple[str, ...] = tuple(ENDPOINT_TITLES)
) -> CoverageResult:
    """Simulate studies, and compare the last mix's intervals with the true values.

    Args:
        design: the design to simulate.
        study_count: the number of studies.
        endpoints: the endpoints to check, which must include "dice_mean".

    Returns:
        The intervals' coverage, and the rate of claims.
    """
    rng = np.random.default_rng(0)
    intervals = defaultdict(list)
    claim_count = 0
    for _ in range(study_count):
        scores, layout = simulate_study(design, rng)
        comparisons = {
            endpoint: compare_endpoint(endpoint, scores[SCORE_BY_ENDPOINT[endpoint]], layout) for endpoint in endpoints
        }
        verdicts = compute_mix_verdicts(comparisons["dice_mean"], MARGIN)
        if "better" in verdicts or "worse" in verdicts:
            claim_count += 1
        for endpoint, comparison in comparisons.items():
            intervals[endpoint].append(comparison.value[-1])
            intervals[f"{endpoint} difference"].append(comparison.difference[-1])

    true_values = {}
    for endpoint, (baseline, last_mix) in compute_true_endpoints(design).items():
        true_values[endpoint] = last_mix
        true_values[f"{endpoint} difference"] = last_mix - baseline
    coverages = {}
    for name, study_intervals in intervals.items():
        estimate, low, high = np.transpose(study_intervals)
        is_reported = ~np.isnan(low)
        if is_reported.any():
            is_covered = (low <= true_values[name]) & (true_values[name] <= high)
            coverages[name] = IntervalCoverage(
                coverage=is_covered[is_reported].mean(),
                relative_width=(high - low)[is_reported].mean() / np.ptp(np.quantile(estimate, [0.025, 0.975])),
                reported_fraction=is_reported.mean(),
            )
    return CoverageResult(claim_count / study_count, coverages)


def measure_power(design: SimulatedDesign, study_count: int) -> tuple[float, np.ndarray]:
    """Simulate pilot studies with a true gain of `REFERENCE_GAIN`, and then a study of the size that each one requires.

    Args:
        design: the pilot studies' design.
        study_count: the number of pilot studies.

    Returns:
        The fraction of the pilots whose follow-up study detects the gain, and the median required size, of shape (3,):
        test patients, splits, seeds.
    """
    rng = np.random.default_rng(1)
    design = add_dice_gain(design, REFERENCE_GAIN)
    detection_count = 0
    sizes = []
    for _ in range(study_count):
        pilot = _simulate_dice_comparison(design, rng)
        size = compute_required_sample_size(REFERENCE_GAIN, pilot.difference_estimate, [design.mix_count - 1])
        if size is None:
            continue
        follow_up_design = replace(
            design,
            patient_count=ceil(size.test_patients / size.splits),
            split_count=size.splits,
            seed_count=size.seeds,
            is_full=True,
        )
        if compute_mix_verdicts(_simulate_dice_comparison(follow_up_design, rng), MARGIN)[-1] == "better":
            detection_count += 1
        sizes.append([size.test_patients, size.splits, size.seeds])
    return detection_count / study_count, np.median(sizes, axis=0)


def _simulate_dice_comparison(design: SimulatedDesign, rng: np.random.Generator) -> EndpointComparison:
    scores, layout = simulate_study(design, rng)
    return compare_endpoint("dice_mean", scores["dice"], layout)


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage with one decimal."""
    return f"{100 * fraction:.1f} %"


def _format_coverage(result: CoverageResult, interval_name: str) -> str:
    if interval_name not in result.intervals:
        return "not given"
    interval = result.intervals[interval_name]
    text = f"{format_percent(interval.coverage)}, {interval.relative_width:.2f}x"
    reported_percent = round(100 * interval.reported_fraction)
    return text if reported_percent == 100 else f"{text} (given in {reported_percent} %)"


def _get_interval_titles(endpoints: tuple[str, ...]) -> dict[str, str]:
    return {
        endpoint + suffix: ENDPOINT_TITLES[endpoint] + suffix
        for endpoint in endpoints
        for suffix in ("", " difference")
    }


def print_markdown_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a table, followed by an empty line."""
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def _print_coverage_by_test_set_size(study_count: int) -> None:
    designs = [SimulatedDesign(image_count) for image_count in (26, 100, 400)]
    null_results = [measure_coverage(design, study_count) for design in designs]
    gain_results = [
        measure_coverage(add_dice_gain(design, REFERENCE_GAIN), study_count, ("dice_mean",)) for design in designs
    ]
    powers, median_sizes = zip(*(measure_power(design, study_count) for design in designs), strict=True)
    cells_by_title = {
        title: [_format_coverage(result, interval_name) for result in null_results]
        for interval_name, title in _get_interval_titles(tuple(ENDPOINT_TITLES)).items()
    }
    cells_by_title |= {
        "mean Dice difference, true gain 0.05": [
            _format_coverage(result, "dice_mean difference") for result in gain_results
        ],
        "studies with a false claim": [format_percent(result.claim_rate) for result in null_results],
        "gain of 0.05 found at the size asked for": [format_percent(power) for power in powers],
        "median size asked for: patients, splits, seeds": [
            f"{patient_count:.0f}, {split_count:.0f}, {seed_count:.0f}"
            for patient_count, split_count, seed_count in median_sizes
        ],
    }
    header = ["test images a split", *(str(design.image_count) for design in designs)]
    print_markdown_table(header, [[title, *cells] for title, cells in cells_by_title.items()])


def _print_sigma_coverage_at_min_patient_count(study_count: int) -> None:
    designs = {
        "51 patients in three splits": SimulatedDesign(patient_count=17),
        "50 patients in one split": SimulatedDesign(patient_count=50, split_count=1),
    }
    interval_titles = _get_interval_titles(("sigma_data", "sigma_case"))
    rows = []
    for title, design in designs.items():
        result = measure_coverage(design, study_count)
        rows.append([title, *(_format_coverage(result, interval_name) for interval_name in interval_titles)])
    print_markdown_table(["test set", *interval_titles.values()], rows)


def _print_coverage_by_design(study_count: int) -> None:
    default = SimulatedDesign(image_count=100)
    designs = {
        "10 test patients, one split": replace(default, patient_count=10, split_count=1),
        "26 images, one split": replace(default, image_count=26, split_count=1),
        "two splits and two seeds": replace(default, split_count=2, seed_count=2),
        "one seed": replace(default, seed_count=1),
        "`full` design": replace(default, is_full=True),
        "every split tests the same patients": replace(default, shares_patients=True),
        "training adds no variance": replace(default, seed_sd=0, split_sd=0),
        "seeds vary three times as much": replace(default, seed_sd=0.15),
        "splits vary four times as much": replace(default, split_sd=0.1),
        "3 of the 12 mixes vary three times as much": replace(default, unstable_mix_count=3),
        "5 mixes": replace(default, mix_count=5),
        "2 mixes": replace(default, mix_count=2),
        "2 mixes, splits vary four times as much": replace(default, mix_count=2, split_sd=0.1),
        "one split, two seeds, 3 mixes vary three times as much": replace(
            default, split_count=1, seed_count=2, unstable_mix_count=3
        ),
    }
    rows = []
    for title, design in designs.items():
        result = measure_coverage(design, study_count, ("dice_mean",))
        cells = [_format_coverage(result, interval_name) for interval_name in ("dice_mean", "dice_mean difference")]
        rows.append([title, *cells, format_percent(result.claim_rate)])
    print_markdown_table(["change", "mean Dice", "difference", "false claims"], rows)


def main() -> None:
    """Print the three tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="the number of simulated studies per table cell")
    study_count = parser.parse_args().studies
    _print_coverage_by_test_set_size(study_count)
    _print_sigma_coverage_at_min_patient_count(study_count)
    _print_coverage_by_design(study_count)


if __name__ == "__main__":
    main()

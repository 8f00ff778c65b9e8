"""Measure the review rule on real data, and print the figures of docs/review.md."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from sigmadice.data.geometry.image import Image
from sigmadice.data.samples import Sample, index_dataset, load_sample
from sigmadice.data.splits import MIN_PATIENT_COUNT, split_patients
from sigmadice.review.calibration import fit_calibration
from sigmadice.review.conformal import compute_conformal_quantile
from sigmadice.review.evidence import compute_bound_coverage, compute_case_scores, compute_run_outcome
from sigmadice.review.flags import flag_cases
from sigmadice.review.metrics import METRICS
from sigmadice.review.ood.detector import fit_reference, get_ood_reasons
from sigmadice.review.ood.features import compute_image_features
from sigmadice.runs.reader import StoredRun, read_run
from sigmadice.stats.ranking import compute_aurc

COVERAGE_LEVEL = 0.9
RESAMPLE_COUNT = 2000


def select_patients(run: StoredRun, patients: Iterable[str]) -> StoredRun:
    """Return the rows of `run` that belong to `patients`."""
    results = run.results.drop(columns="held_out", errors="ignore")
    return StoredRun(run.settings, *(table[table["patient"].isin(patients)] for table in (results, run.inputs)))


def evaluate_split(calibration_run: StoredRun, test_run: StoredRun) -> dict[str, float]:
    """Calibrate on one run, and return the rule's outcome on the other.

    The acceptable Dice is the lower quartile of the calibration cases' worst classes. If that is 0, which every case
    would meet, it is the lower quartile of the values above 0.
    """
    worst_by_case = calibration_run.results.groupby("case").agg({"dice": "min", "patient": "first"})
    acceptable = worst_by_case["dice"].quantile(0.25) or worst_by_case["dice"][worst_by_case["dice"] > 0].quantile(0.25)
    rows = flag_cases(test_run.results, test_run.inputs, fit_calibration(calibration_run, acceptable, COVERAGE_LEVEL))
    outcome = compute_run_outcome(rows, METRICS["dice"], acceptable)
    constant_bound = min(
        -compute_conformal_quantile(-class_rows["dice"].to_numpy(), class_rows["patient"].to_numpy(), COVERAGE_LEVEL)
        for _, class_rows in calibration_run.results.groupby("class")
    )
    non_empty_rows = rows[rows["volume"] > 0]
    return {
        **{f"{metric.title} bound held": compute_bound_coverage(rows, metric).estimate for metric in METRICS.values()},
        "Dice bound held, mask not empty": compute_bound_coverage(non_empty_rows, METRICS["dice"]).estimate,
        "acceptable Dice": acceptable,
        "cleared": outcome.cleared.estimate,
        "cleared by a constant bound": float(constant_bound >= acceptable),
        "cleared and unacceptable": outcome.unacceptable_of_cleared.count / outcome.cleared.total,
        "unacceptable": outcome.unacceptable_of_all.estimate,
    }


def measure_bound_coverage(arguments: argparse.Namespace) -> None:
    """Calibrate on a random half of the runs' patients and evaluate on the other half, repeatedly."""
    runs = [read_run(directory) for directory in arguments.runs]
    generator = np.random.default_rng(0)
    tables = (pd.concat([getattr(run, name) for run in runs], ignore_index=True) for name in ("results", "inputs"))
    pooled = StoredRun(runs[0].settings, *tables)
    patients = pooled.results["patient"].unique().tolist()
    halves = (np.array_split(generator.permutation(patients), 2) for _ in range(arguments.splits))
    splits = pd.DataFrame(
        [
            evaluate_split(select_patients(pooled, calibration_run), select_patients(pooled, test_run))
            for calibration_run, test_run in halves
        ]
    )
    print(f"{pooled.results['case'].nunique()} cases of {len(patients)} patients, {len(splits)} splits")
    print(splits.agg(["mean", "sem"]).T.join(splits.quantile([0.05, 0.95]).T).round(3).to_string())
    print(f"unacceptable among the cleared: {splits['cleared and unacceptable'].sum() / splits['cleared'].sum():.3f}")


def measure_ranking(arguments: argparse.Namespace) -> None:
    """Calibrate on one run and rank another. Intervals are from a paired bootstrap over patients."""
    test_run = read_run(arguments.test)
    generator = np.random.default_rng(0)
    rows = flag_cases(test_run.results, test_run.inputs, fit_calibration(read_run(arguments.validation)))
    rows = rows[rows["volume"] > 0] if arguments.non_empty else rows
    risk, confidence = compute_case_scores(rows)
    scores = confidence.to_numpy()
    risks = risk.to_numpy()
    patients = list(risk.groupby(rows.groupby("case")["patient"].first()).indices.values())

    def compute_excess_aurc(case_indices: np.ndarray) -> list[float]:
        oracle = compute_aurc(-risks[case_indices], risks[case_indices])
        return [compute_aurc(score, risks[case_indices]) - oracle for score in scores[case_indices].T]

    draws = generator.integers(len(patients), size=(RESAMPLE_COUNT, len(patients)))
    resampled = pd.DataFrame(
        [compute_excess_aurc(np.concatenate([patients[patient_index] for patient_index in draw])) for draw in draws]
    )
    measured = pd.Series(compute_excess_aurc(np.arange(len(risk))), index=confidence.columns)
    low, high = resampled.sub(resampled[0], axis=0).quantile([0.025, 0.975]).to_numpy()
    print(f"{len(risk)} cases of {len(patients)} patients; mean risk {risk.mean():.3f}")
    table = {"excess AURC": measured, "of mean entropy's": measured / measured["mean entropy"]}
    table |= {"minus predicted Dice's": measured - measured.iloc[0], "low": low, "high": high}
    print(pd.DataFrame(table).round(4).to_string())


def create_blur(sigma: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a Gaussian blur of `sigma` pixels, which keeps integer images integer."""

    def apply_blur(pixels: np.ndarray) -> np.ndarray:
        blurred_pixels = ndimage.gaussian_filter(pixels, sigma, axes=range(1, pixels.ndim))
        return blurred_pixels.round() if (pixels == pixels.round()).all() else blurred_pixels

    return apply_blur


def create_window_sampler(dataset_path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that replaces an image by a window of its shape from another data set, around a label."""
    samples = index_dataset(dataset_path, None, "exclude").samples
    generator = np.random.default_rng(0)
    if len({sample.patient for sample in samples}) >= MIN_PATIENT_COUNT:
        samples = split_patients(samples, 0).test
    scans = [(scan.image.array, np.argwhere(scan.label)) for scan in map(load_sample, samples)]

    def sample_window(pixels: np.ndarray) -> np.ndarray:
        array, label_coordinates = scans[generator.integers(len(scans))]
        size = np.array(pixels.shape[1:])
        start = np.clip(
            label_coordinates[generator.integers(len(label_coordinates))] - size // 2,
            0,
            np.maximum(array.shape[1:] - size, 0),
        )
        return array[:, *map(slice, start, start + size)]

    return sample_window


def measure_ood_detection(arguments: argparse.Namespace) -> None:
    """Flag the test patients' images, changed and unchanged, against references as large as the validation part."""
    patient_split = split_patients(index_dataset(arguments.data, arguments.crop, "include").samples, 0)
    sample_other_modality = create_window_sampler(arguments.other)
    generator = np.random.default_rng(0)

    def compute_feature_table(images: Iterable[tuple[Sample, Image]], change: Callable = np.asarray) -> pd.DataFrame:
        rows = [
            compute_image_features(replace(image, array=change(image.array))) | {"patient": sample.patient}
            for sample, image in images
        ]
        return pd.DataFrame(rows)

    def sample_rescaled_window(pixels: np.ndarray) -> np.ndarray:
        window_pixels = sample_other_modality(pixels)
        return np.interp(window_pixels, (window_pixels.min(), window_pixels.max()), (pixels.min(), pixels.max()))

    changes = {
        "ordinary": np.asarray,
        **{f"blurred, sigma {sigma}": create_blur(sigma) for sigma in (1, 2, 4)},
        "inverted": lambda pixels: pixels.max() + pixels.min() - pixels,
        "other modality, under this header": sample_other_modality,
        "other modality, also in this range": sample_rescaled_window,
    }
    pooled = compute_feature_table(
        (sample, load_sample(sample).image) for sample in patient_split.train + patient_split.validation
    )
    test_images = [(sample, load_sample(sample).image) for sample in patient_split.test]
    features_by_change = {name: compute_feature_table(test_images, change) for name, change in changes.items()}
    reference_size = len({sample.patient for sample in patient_split.validation})
    flagged_fractions = []
    for _ in range(arguments.splits):
        reference = fit_reference(
            pooled[pooled["patient"].isin(generator.permutation(pooled["patient"].unique())[:reference_size])]
        )
        flagged_fractions.append(
            {name: (get_ood_reasons(table, reference, {}) != "").mean() for name, table in features_by_change.items()}
        )
    print(
        f"{len(test_images)} test images; {len(flagged_fractions)} references of {reference_size} patients; % flagged"
    )
    print((100 * pd.DataFrame(flagged_fractions).agg(["mean", "min", "max"]).T).round(1).to_string())
    is_flagged = get_ood_reasons(features_by_change["ordinary"], None, {}) != ""
    print(f"ordinary, with no calibration: {100 * is_flagged.mean():.1f}")


def main() -> None:
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    subparsers = {}
    for name, check in {
        "bound": measure_bound_coverage,
        "ranking": measure_ranking,
        "inputs": measure_ood_detection,
    }.items():
        subparsers[name] = commands.add_parser(name, help=check.__doc__)
        subparsers[name].set_defaults(check=check)
    subparsers["bound"].add_argument(
        "runs", type=Path, nargs="+", help="labelled runs of one model on held-out patients"
    )
    subparsers["bound"].add_argument("--splits", type=int, default=200)
    subparsers["ranking"].add_argument("validation", type=Path)
    subparsers["ranking"].add_argument("test", type=Path)
    subparsers["ranking"].add_argument("--non-empty", action="store_true", help="only masks that are not empty")
    subparsers["inputs"].add_argument("data", type=Path)
    subparsers["inputs"].add_argument(
        "other", type=Path, help="a labelled data set of another modality, with as many axes"
    )
    subparsers["inputs"].add_argument("--crop", type=int)
    subparsers["inputs"].add_argument("--splits", type=int, default=30)
    arguments = parser.parse_args()
    arguments.check(arguments)


if __name__ == "__main__":
    main()

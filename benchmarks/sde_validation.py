"""Measure the figures of docs/sde.md and docs/compare.md.

    python -m benchmarks.sde_validation DATA OUT [STAGE ...]

DATA holds lidc_nodules, msd_hippocampus and cbis_ddsm_mass. All stages take about an hour on one core, and a second
run reuses what the first finished.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import yaml
from PIL import Image
from scipy import ndimage, stats

import sigmadice
from sigmadice.bundle.record import read_plan
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.compare.runner import run_comparison
from sigmadice.data.samples import index_dataset, load_sample
from sigmadice.data.splits import split_patients
from sigmadice.inferers import PatchInferer
from sigmadice.jobs.store import WEIGHTS_PATH
from sigmadice.stats.method_comparison import compute_correlation, fill_missing_with_maximum
from sigmadice.zoo.network import load_network

LIDC_SETTINGS = {"data": "lidc_nodules", "negatives": "include", "passes": 16, "members": 3, "train": {"steps": 1000}}
HIPPOCAMPUS_SETTINGS = {"data": "msd_hippocampus", "slice_passes": [20], "train": {"steps": 350}}
UNET_AND_SDE = {"methods": ["unet", "sde"]}
COMPARISONS: dict[str, dict[str, Any]] = {
    "raters": LIDC_SETTINGS | UNET_AND_SDE,
    "hippocampus": HIPPOCAMPUS_SETTINGS | UNET_AND_SDE,
    "one_label": {"data": "lidc_nodules", "passes": 8, "train": {"steps": 900, "raters": False}} | UNET_AND_SDE,
    # These share the directory, and so the trainings, of the stage that is named before the plus.
    "hippocampus+paper": HIPPOCAMPUS_SETTINGS | {"methods": ["unet", "sde", "sde_paper"], "seeds": [0]},
    "raters+all": LIDC_SETTINGS | {"seeds": [0]},
}
DEFAULT_STAGES = [
    *("raters", "unfamiliar", "few_images", "hippocampus", "slices", "one_label", "label_noise"),
    *("hippocampus+paper", "slices", "raters+all", "unfamiliar"),
]
RUN_SETTINGS = {"progress": False, "previews": False, "report": False, "threads": 1}
TEST_CASE_LIMIT = 150
CHANGED_CASE_COUNT = 60


def run_named_comparison(name: str, data_directory: Path, output_directory: Path) -> None:
    """Run one of `COMPARISONS`, and print its methods.csv."""
    settings = COMPARISONS[name] | {"data": str(data_directory / COMPARISONS[name]["data"]), "workers": 1}
    (output_directory / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    directory = run_comparison(output_directory / f"{name}.yaml", output_directory / name.partition("+")[0]).parent
    print(pd.read_csv(directory / "methods.csv").drop(columns="bundle").round(4).to_string())


def list_bundles(directory: Path, method: str) -> dict[int, Path]:
    """Return the bundles of one method of a comparison, by seed."""
    rows = pd.read_csv(directory / "methods.csv")
    return {row.seed: directory / row.bundle for row in rows[rows["method"] == method].itertuples()}


def read_method_results(directory: Path, method: str, seed: int) -> pd.DataFrame:
    """Return a comparison's results for one method and seed, indexed by case."""
    table = pd.read_csv(directory / "results.csv", low_memory=False)
    return table[(table["method"] == method) & (table["seed"] == seed)].set_index("case")


def run_bundle(
    bundle_root: Path, config_name: str, data_directory: Path, output_directory: Path, **settings: Any
) -> pd.DataFrame:
    """Run a config unless its results exist, and return them indexed by case."""
    if not (output_directory / "results.csv").exists():
        run_config(
            bundle_root,
            config_name,
            dataset_dir=data_directory,
            output_dir=output_directory,
            maps=False,
            **RUN_SETTINGS,
            **settings,
        )
    return pd.read_csv(output_directory / "results.csv").set_index("case")


def retrain_and_compare(
    name: str, comparison: str, data_directory: Path, output_directory: Path, **settings: Any
) -> None:
    """Retrain a comparison's SDE U-Nets with one change, and print both versions' scores on the same test cases."""
    for seed, original_bundle_root in list_bundles(output_directory / comparison, "sde").items():
        if not ((bundle_root := output_directory / name / f"bundle{seed}") / WEIGHTS_PATH).exists():
            write_bundle(original_bundle_root, bundle_root, settings)
            run_config(bundle_root, "train", dataset_dir=data_directory, calibrate=False, **RUN_SETTINGS)
        passes = COMPARISONS[comparison]["passes"]
        after = run_bundle(
            bundle_root,
            "evaluate",
            data_directory,
            output_directory / name / f"test{seed}",
            part="test",
            limit=TEST_CASE_LIMIT,
            passes=passes,
        )
        before = read_method_results(output_directory / comparison, "sde", seed).loc[after.index]
        for score in ("epistemic", "aleatoric"):
            print(f"{name}, seed {seed}, {score}: {before[score].mean():.4f} before, {after[score].mean():.4f} after")


def measure_few_images(data_directory: Path, output_directory: Path) -> None:
    """Retrain on 5 % of the patients."""
    retrain_and_compare("few_images", "raters", data_directory / "lidc_nodules", output_directory, p=5)


def measure_label_noise(data_directory: Path, output_directory: Path) -> None:
    """Retrain on labels that are randomly eroded or dilated by a pixel, and shifted by up to a pixel per axis."""
    source = data_directory / "lidc_nodules"
    directory = output_directory / "label_noise" / "data"
    generator = np.random.default_rng(0)
    (directory / "labels").mkdir(parents=True, exist_ok=True)
    table = pd.read_csv(source / "cases.csv")[["image", "label", "patient"]]
    for name in table["label"]:
        label = np.array(Image.open(source / name)) > 0
        changed = (ndimage.binary_erosion, np.copy, ndimage.binary_dilation)[generator.integers(3)](label)
        shifted = np.roll(changed if changed.any() else label, generator.integers(-1, 2, 2), (0, 1))
        Image.fromarray(shifted.astype(np.uint8) * 255).save(directory / name)
    table.assign(image=[source / name for name in table["image"]]).to_csv(directory / "cases.csv", index=False)
    retrain_and_compare("label_noise", "one_label", directory, output_directory)


def measure_ood_scores(data_directory: Path, output_directory: Path) -> None:
    """Print the AUROC of the epistemic score for changed against ordinary test crops. A blank ranks highest."""
    generator = np.random.default_rng(0)
    mammograms = sorted((data_directory / "cbis_ddsm_mass" / "images").iterdir())

    def sample_mammogram_window(_: np.ndarray) -> np.ndarray:
        pixels = np.array(Image.open(mammograms[generator.integers(len(mammograms))]))
        row, column = generator.choice(np.argwhere(pixels[32:-32, 32:-32] > 60))
        return pixels[row : row + 64, column : column + 64]

    changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "blur1": lambda pixels: ndimage.gaussian_filter(pixels.astype(float), 1).round(),
        "blur2": lambda pixels: ndimage.gaussian_filter(pixels.astype(float), 2).round(),
        "inverted": lambda pixels: 255 - pixels,
        "foreign": sample_mammogram_window,
    }
    cases = generator.choice(
        read_method_results(output_directory / "raters", "sde", 0).index, CHANGED_CASE_COUNT, replace=False
    )
    rows = []
    for name, change in changes.items():
        (directory := output_directory / "unfamiliar" / name).mkdir(parents=True, exist_ok=True)
        for case in cases:
            pixels = np.array(Image.open(data_directory / "lidc_nodules" / "images" / f"{case}.png"))
            Image.fromarray(change(pixels).astype(np.uint8)).save(directory / f"{case}.png")
        for method in ("sde", "dropout", "ensemble"):
            for seed, bundle_root in list_bundles(output_directory / "raters", method).items():
                members = sorted(map(str, bundle_root.parent.glob(f"*/{WEIGHTS_PATH}"))) if method == "ensemble" else []
                run_directory = output_directory / "unfamiliar" / f"{name}-{method}{seed}"
                changed_scores = run_bundle(
                    bundle_root, "inference", directory, run_directory, passes=16, checkpoints=members, seed=seed
                )["epistemic"]
                ordinary_scores = read_method_results(output_directory / "raters", method, seed)["epistemic"]
                auroc = (
                    stats.mannwhitneyu(changed_scores.fillna(np.inf), ordinary_scores.fillna(np.inf))[0]
                    / len(changed_scores)
                    / len(ordinary_scores)
                )
                rows.append({"change": name, "method": method, "auroc": auroc, "blank": changed_scores.isna().mean()})
    print(pd.DataFrame(rows).groupby(["method", "change"]).agg(["mean", "min"]).round(3).to_string())


def measure_slice_correlations(data_directory: Path, output_directory: Path) -> None:
    """Print the median patient's correlations, and the paper preset's last diffusion by distance to the contour."""
    table = pd.read_csv(output_directory / "hippocampus" / "slices.csv").query("label_area > 0")
    correlations = pd.read_csv(output_directory / "hippocampus" / "correlations.csv").drop(columns=["case", "class"])
    print(correlations.groupby(["method", "seed", "patient"]).mean().groupby(["method", "seed"]).median().T.round(3))
    for (method, seed), model_slices in table.groupby(["method", "seed"]):
        suffix = "_paper" if method == "sde_paper" else ""
        model_slices = model_slices.assign(
            epistemic=model_slices[f"epistemic{suffix}"], aleatoric=model_slices[f"aleatoric{suffix}"]
        )
        pooled = [
            compute_correlation(fill_missing_with_maximum(group["epistemic"]), group["dice"])
            for _, group in model_slices.groupby("patient")
        ]
        by_area = [
            compute_correlation(group["aleatoric"], group["area"])
            for _, group in model_slices.groupby(["case", "class"])
        ]
        print(
            f"{method}, seed {seed}: epistemic with Dice, a patient's scans and classes pooled {np.median(pooled):.3f};"
        )
        mean_aleatoric = model_slices["aleatoric"].mean()
        print(f"  aleatoric with predicted area {np.nanmedian(by_area):.3f}, and its mean {mean_aleatoric:.4f}")
    samples = split_patients(index_dataset(data_directory / "msd_hippocampus", None, "exclude").samples, 0).test[::5]
    for seed, bundle_root in list_bundles(output_directory / "hippocampus", "sde_paper").items():
        plan = read_plan(str(bundle_root))
        network = load_network(bundle_root)
        means = []
        for scan in map(load_sample, samples):
            image = torch.from_numpy(plan.preprocess_image(scan.image).array)[None]
            (prediction,) = sigmadice.estimate(
                network, image, "sde", 2, PatchInferer(plan), activation="sigmoid"
            ).predictions
            diffusion = prediction.accumulator.diffusion.numpy()
            inside = prediction.accumulator.mean.amax(0).numpy() > 0.5
            eroded = ndimage.binary_erosion(inside)
            dilated = ndimage.binary_dilation(inside)
            means.append([diffusion[region].mean() for region in (eroded, dilated & ~eroded, ~dilated)])
        print(f"paper preset, seed {seed}: diffusion inside, at the edge and outside", np.nanmean(means, 0).round(4))


def main() -> None:
    """Run the stages that the command line names."""
    stages = {
        "few_images": measure_few_images,
        "unfamiliar": measure_ood_scores,
        "label_noise": measure_label_noise,
        "slices": measure_slice_correlations,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="*", default=DEFAULT_STAGES, help=" ".join(DEFAULT_STAGES))
    arguments = parser.parse_args()
    data_directory = arguments.data.resolve()
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages:
        print(f"## {name}", flush=True)
        if name in COMPARISONS:
            run_named_comparison(name, data_directory, output_directory)
        else:
            stages[name](data_directory, output_directory)


if __name__ == "__main__":
    main()

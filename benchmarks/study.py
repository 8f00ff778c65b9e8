"""A study, compared with a stock MONAI bundle that trains and evaluates the same models, one process per model."""

import argparse
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.datasets import write_mammograms
from benchmarks.measurement import MarkdownTable, measure_bundle, measure_module
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.loading import write_image
from sigmadice.data.samples import Sample, load_sample
from sigmadice.io.files import write_json

CROP_SIZE = 64
STEP_COUNT = 300
# The stock models share no work, so the time of all is extrapolated from this many per worker.
STOCK_MODELS_PER_WORKER = 2
STOCK_BUNDLE_ROOT = Path(__file__).parent / "stock"


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the time, Dice and memory of both implementations."""
    patient_path = options.patient or write_mammograms(options, 600, seed=1)
    synthetic_path = options.synthetic or write_mammograms(options, 900, seed=2)
    directory = options.directory / "study"
    worker_count = len(os.sched_getaffinity(0)) if options.device == "cpu" else 1
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    settings = {
        "patient": str(patient_path),
        "synthetic": str(synthetic_path),
        "crop": CROP_SIZE,
        "train": {"steps": STEP_COUNT},
        "levels": options.levels,
        "splits": [0],
        "seeds": [0, 1],
        "compute": "cpu" if options.device == "cpu" else "gpu",
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(settings))
    study_cost = measure_module("sigmadice", "study", directory / "study.yaml", "--out", directory / "output")
    dice_by_model = pd.read_csv(directory / "output/results.csv").groupby(["p", "q", "seed"])["dice"].mean()

    stock_model_count = STOCK_MODELS_PER_WORKER * worker_count
    stride = max(len(dice_by_model) // stock_model_count, 1)
    selected_dice = dice_by_model.iloc[::stride].iloc[:stock_model_count]
    job_paths = [
        _write_stock_job(directory, options.device, patient_path, synthetic_path, p, q, seed)
        for p, q, seed in selected_dice.index
    ]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(worker_count) as pool:
        stock_costs = list(pool.map(lambda path: measure_bundle(STOCK_BUNDLE_ROOT, "train", 1, job=path), job_paths))
    stock_seconds = (time.perf_counter() - start_time) * len(dice_by_model) / len(job_paths)
    MarkdownTable(f"A study: {STEP_COUNT} steps on windows of {CROP_SIZE} pixels").add_row(
        {
            "models": len(dice_by_model),
            "stock, s": stock_seconds,
            "sigmadice, s": study_cost.seconds,
            "ratio": stock_seconds / study_cost.seconds,
            "stock, Dice": sum(float(Path(f"{path}.dice").read_text()) for path in job_paths) / len(job_paths),
            "sigmadice, Dice": selected_dice.mean(),
            "stock, MB a process": max(cost.megabytes for cost in stock_costs),
            "sigmadice, MB a process": study_cost.megabytes,
        }
    )


def _write_stock_job(
    directory: Path, device: str, patient_path: Path, synthetic_path: Path, p: float, q: float, seed: int
) -> Path:
    """Write one stock model's input. Cropping the windows and planning the network are not charged to its time."""
    data = TrainingData(str(patient_path), str(synthetic_path), p, q, crop=CROP_SIZE, negatives="exclude")
    samples_by_part = {"train": data.samples, "validation": data.parts.validation, "test": data.parts.test}
    job = {part: _write_windows(directory / "windows", samples) for part, samples in samples_by_part.items()}
    job_path = directory / f"p{p}_q{q}_seed{seed}.json"
    write_json(
        job_path, job | {"plan": data.plan.model_dump(), "steps": STEP_COUNT, "seed": int(seed), "device": device}
    )
    return job_path


def _write_windows(directory: Path, samples: Sequence[Sample]) -> list[dict[str, str]]:
    """Write each sample as NIfTI, and return MONAI's list of image and label paths."""
    items = []
    for sample in samples:
        image_path = directory / f"{sample.content_digest}_image.nii"
        label_path = directory / f"{sample.content_digest}_label.nii"
        if not label_path.exists():
            scan = load_sample(sample)
            write_image(image_path, scan.image)
            write_image(label_path, replace(scan.image, array=scan.label[None]))
        items.append({"image": str(image_path), "label": str(label_path)})
    return items

"""The `fast` mode on sparse targets: its speed against a plain loop, and its effect on the measures."""

import argparse
import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from monai.bundle import load

from benchmarks import datasets
from benchmarks.measurement import MarkdownTable, measure_call
from benchmarks.peers import accumulate_passes, wrap_for_plain_loop
from sigmadice.bundle.loading import labelled_cases
from sigmadice.bundle.record import read_plan
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.scans import Scan
from sigmadice.estimation import Estimator
from sigmadice.inferers import PatchInferer
from sigmadice.measures.case import measure_case
from sigmadice.measures.lesions import label_components
from sigmadice.sampling.accumulator import Accumulator

PASS_COUNT = 20
TIMED_PASS_COUNT = 2
# A lesion counts if the full mode finds it in this fraction of its passes, as for the outer contour.
MIN_DETECTION_FRACTION = 0.1


def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for whole mammograms and for volumes with one lesion."""
    table = MarkdownTable(f"The fast mode: {PASS_COUNT} passes")
    mammograms = options.patient or datasets.write_mammograms(options, 600, seed=1)
    volumes = datasets.write_volumes(options, 4, (256, 256, 64))
    for name, bundle_root, dataset_directory, part, case_limit in (
        ("whole mammograms", datasets.train_bundle(options, mammograms, steps=1500), mammograms, options.part, 150),
        ("a lesion in a volume", datasets.train_volume_bundle(options), volumes, None, 4),
    ):
        plan = read_plan(str(bundle_root))
        listing = labelled_cases(str(dataset_directory), str(bundle_root), plan, part, (), case_limit)
        scans = [entry.load() for entry in listing.entries]
        table.add_row({"images": name} | _compare_modes(bundle_root, scans, options.device))


@torch.no_grad()
def _compare_modes(bundle_root: Path, scans: Sequence[Scan], device: str) -> dict[str, object]:
    plan = read_plan(str(bundle_root))
    network = load(bundle_root.name, bundle_dir=bundle_root.parent, device=device).eval()
    inferer = PatchInferer(plan)
    dropout_network = wrap_for_plain_loop(copy.deepcopy(network))
    estimators = {"full": Estimator(), "another seed": Estimator(seed=1), "fast": Estimator(fast=True)}
    warm_up_image = torch.randn(1, plan.in_channels, *plan.patch_size, device=device)
    accumulate_passes(dropout_network, warm_up_image, inferer, 1)
    for estimator in estimators.values():
        estimator(network, warm_up_image, inferer)

    seconds = dict.fromkeys(["plain", *estimators], 0.0)
    rows = []
    lesion_rows = []
    for case_index, scan in enumerate(scans):
        preprocessed = plan.preprocess_image(scan.image)
        image = torch.from_numpy(preprocessed.array)[None].to(device)
        label = resample(scan.label, Grid.from_image(scan.image), Grid.from_image(preprocessed)).copy()
        loop_cost = measure_call(partial(accumulate_passes, dropout_network, image, inferer, TIMED_PASS_COUNT), device)
        seconds["plain"] += loop_cost.seconds * PASS_COUNT / TIMED_PASS_COUNT
        accumulators = {}
        for mode, estimator in estimators.items():
            start_time = time.perf_counter()
            (prediction,) = estimator(network, image, inferer).predictions
            seconds[mode] += time.perf_counter() - start_time
            accumulators[mode] = prediction.accumulator
            tables = measure_case(replace(prediction, scan=replace(prediction.scan, label=label)))
            rows.append(
                {"mode": mode, "index": case_index, "passes": prediction.accumulator.pass_count} | tables.results[0]
            )
        lesion_rows += _find_missed_lesions(accumulators)

    results = pd.DataFrame(rows).set_index(["mode", "index"])
    summary: dict[str, object] = {"cases": len(scans), "plain loop, s": seconds["plain"]}
    summary |= {f"ratio, {mode}": seconds["plain"] / seconds[mode] for mode in ("full", "fast")}
    summary["mean passes"] = results["passes"]["fast"].mean()
    for column in ("agreement", "sigma_dice"):
        values = results[column].astype(float)
        for mode in ("fast", "another seed"):
            summary[f"RMS change of {column}, {mode}"] = float(((values[mode] - values["full"]) ** 2).mean() ** 0.5)
    is_missed = pd.DataFrame(lesion_rows)
    return summary | {f"lesions lost, {mode}": f"{is_missed[mode].sum()} of {len(is_missed)}" for mode in is_missed}


def _find_missed_lesions(accumulators: dict[str, Accumulator]) -> list[dict[str, bool]]:
    """Return, for each lesion of the full mode and each other mode, whether no pass of that mode overlaps it."""
    image_box = tuple(slice(0, size) for size in accumulators["full"].mean.shape[1:])
    votes_by_mode = {mode: accumulator.masks[0].count_votes(image_box) for mode, accumulator in accumulators.items()}
    lesion_map, lesion_count = label_components(votes_by_mode.pop("full") >= MIN_DETECTION_FRACTION * PASS_COUNT)
    overlaps_by_mode = {
        mode: np.bincount(lesion_map[votes > 0], minlength=lesion_count + 1) for mode, votes in votes_by_mode.items()
    }
    return [
        {mode: overlaps[lesion_number] == 0 for mode, overlaps in overlaps_by_mode.items()}
        for lesion_number in range(1, lesion_count + 1)
    ]

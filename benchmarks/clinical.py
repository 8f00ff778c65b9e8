"""Inference on images of clinical size: the time outside the network, and the memory."""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import datasets
from benchmarks.measurement import MarkdownTable, measure_module
from sigmadice.bundle.running import run_config
from sigmadice.networks import UNet
from sigmadice.sampling.optimization.fast_forward import FastForward


def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for a CT volume and for a mammogram, each measured in a new process."""
    table = MarkdownTable("Clinical sizes: inference with maps and report")
    output_directory = options.directory / "clinical"
    mammograms = options.patient or datasets.write_mammograms(options, 600, seed=1)
    mammogram_bundle = datasets.train_bundle(options, mammograms, steps=1500)
    volume_bundle = datasets.train_volume_bundle(options)
    for name, bundle_root, image_directory in (
        ("CT, 512 x 512 x 99", volume_bundle, datasets.write_volumes(options, 1, datasets.CT_SHAPE)),
        ("mammogram, 4,000 x 3,300", mammogram_bundle, datasets.write_large_mammogram(options)),
    ):
        shutil.rmtree(output_directory, ignore_errors=True)
        cost = measure_module("benchmarks.clinical", bundle_root, image_directory, output_directory, options.device)
        network_seconds = json.loads((output_directory / "network_seconds.json").read_text())
        table.add_row(
            {
                "image": name,
                "s": cost.seconds,
                "outside the network, %": 100 - 100 * network_seconds / cost.seconds,
                "MB": cost.megabytes,
            }
        )


def _run_timed_inference(bundle_root: str, image_directory: str, output_directory: str, device: str) -> None:
    network_seconds = 0.0

    def add_timer(forward: Callable) -> Callable:
        def call_with_timer(*arguments: Any) -> Any:
            nonlocal network_seconds
            previous_seconds = network_seconds
            start_time = time.perf_counter()
            outputs = forward(*arguments)
            # This overwrites the time that nested calls added.
            network_seconds = previous_seconds + time.perf_counter() - start_time
            return outputs

        return call_with_timer

    with (
        mock.patch.object(FastForward, "__call__", add_timer(FastForward.__call__)),
        mock.patch.object(UNet, "forward", add_timer(UNet.forward)),
    ):
        run_config(
            Path(bundle_root),
            "inference",
            dataset_dir=Path(image_directory),
            output_dir=Path(output_directory),
            device=device,
            amp=device != "cpu",
        )
    Path(output_directory, "network_seconds.json").write_text(json.dumps(network_seconds))


if __name__ == "__main__":
    _run_timed_inference(*sys.argv[1:])

"""Time sigmadice and its alternatives, on Linux. With no benchmark names, run all of them."""

import argparse
import importlib
import logging
import os
import platform
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks.measurement import parse_absolute_path

BENCHMARK_NAMES = ("sampling", "fast", "study", "commands", "clinical", "overlay")


def main() -> None:
    """Parse the command line, and call `run_benchmark` of each named module."""
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARK_NAMES))
    parser.add_argument("--device", default="cpu", help="with cuda, everything runs in mixed precision")
    path_options = {
        "--directory": "keeps the simulated data and trained bundles for the next run",
        "--patient": "labelled mammograms (default: simulated)",
        "--synthetic": "the study's synthetic data set (default: simulated)",
        "--ct": "a NIfTI volume for the overlay (default: simulated)",
    }
    for flag, description in path_options.items():
        parser.add_argument(flag, type=parse_absolute_path, help=description)
    parser.add_argument("--part", default="test", choices=["validation", "test"], help="patients for the fast mode")
    parser.add_argument("--levels", type=int, nargs="+", default=[50, 100], help="the study's levels")
    options = parser.parse_args()
    if unknown_names := set(options.names) - set(BENCHMARK_NAMES):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hardware = platform.machine() if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{hardware}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.directory = options.directory or Path(temporary_directory)
        options.directory.mkdir(parents=True, exist_ok=True)
        for name in options.names or BENCHMARK_NAMES:
            importlib.import_module(f"benchmarks.{name}").run_benchmark(options)


main()

"""Each command and bundle config from start to exit, at a usual size and at ten times that size."""

import argparse
import shutil
from functools import partial
from pathlib import Path

from benchmarks.measurement import Cost, MarkdownTable, measure_bundle, measure_module

USUAL_CASE_COUNT = 30
LARGE_CASE_COUNT = 10 * USUAL_CASE_COUNT
CONFIG_NAMES_BY_BUNDLE = {"sde_unet": ["inference"], "unet": ["evaluate", "inference"]}

measure_command = partial(measure_module, "sigmadice")


def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for each command."""
    table = MarkdownTable(f"Commands: {USUAL_CASE_COUNT} and {LARGE_CASE_COUNT} simulated mammograms of 128 pixels")
    usual_costs = _measure_commands(options.directory / "commands_usual", USUAL_CASE_COUNT, options.device)
    large_costs = _measure_commands(options.directory / "commands_large", LARGE_CASE_COUNT, options.device)
    for name, usual_cost in usual_costs.items():
        large_cost = large_costs[name]
        table.add_row(
            {
                "command": name,
                "s": usual_cost.seconds,
                "s at 10x": large_cost.seconds,
                "ratio": large_cost.seconds / usual_cost.seconds,
                "MB": round(usual_cost.megabytes),
                "MB at 10x": round(large_cost.megabytes),
            }
        )


def _measure_commands(directory: Path, case_count: int, device: str) -> dict[str, Cost]:
    shutil.rmtree(directory, ignore_errors=True)
    training_data = directory / "training"
    test_data = directory / "test"
    costs = {"--help": measure_command("--help")}
    costs["simulate"] = measure_command("simulate", "--out", training_data, "--cases", case_count, "--size", 128)
    measure_command("simulate", "--out", test_data, "--cases", case_count, "--size", 128, "--seed", 1)
    costs["inspect"] = measure_command("inspect", training_data, "--out", directory / "inspection")
    costs["convert"] = measure_command("convert", training_data, "--out", directory / "converted")
    for name, config_names in CONFIG_NAMES_BY_BUNDLE.items():
        bundle_root = directory / name
        costs[f"new {name}"] = measure_command("new", name, bundle_root)
        costs[f"{name}: train, 100 steps"] = measure_bundle(
            bundle_root, "train", dataset_dir=training_data, steps=100, device=device
        )
        for config_name in config_names:
            settings = {"dataset_dir": test_data, "output_dir": directory / f"{name}_{config_name}", "device": device}
            costs[f"{name}: {config_name}"] = measure_bundle(bundle_root, config_name, amp=device != "cpu", **settings)
    unet_root = directory / "unet"
    costs["calibrate"] = measure_command("calibrate", directory / "unet_evaluate", "--bundle", unet_root)
    costs["attach"] = measure_command("attach", unet_root)
    prediction_directories = [directory / "unet_inference", directory / "sde_unet_inference"]
    costs["score"] = measure_command(
        "score", *prediction_directories, "--labels", test_data, "--out", directory / "scores"
    )
    costs["package"] = measure_command("package", unet_root, "--out", directory / "package")
    return costs

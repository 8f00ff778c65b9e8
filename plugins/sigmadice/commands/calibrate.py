"""Fit a calibration on a labelled run, and store it in the bundle."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice calibrate`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument(
        "results", type=Path, help="the output directory of a run on labelled cases, or its results.csv"
    )
    parser.add_argument("--bundle", type=Path, required=True, help="the bundle that produced the run")
    add_rule_arguments(parser)


def add_rule_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that define a review rule.

    Args:
        parser: The parser of `calibrate` or of `nnunet calibrate`.
    """
    parser.add_argument(
        "--acceptable", type=float, metavar="X", help="review cases whose bound is worse than X (default: only rank)"
    )
    parser.add_argument("--level", type=float, default=0.9, help="the coverage probability of the bound (default: 0.9)")
    parser.add_argument(
        "--metric",
        choices=("dice", "surface_dice", "hd95"),
        default="dice",
        help="the metric that X refers to (default: dice)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Fit and store the calibration, and print its summary.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.bundle.replacement import complete_interrupted_save
    from sigmadice.report.worklist.summary import describe_calibration
    from sigmadice.review.calibration import (
        DEFAULT_CALIBRATION_PATH,
        fit_calibration,
        read_labelled_run,
        store_calibration,
    )

    run_directory = arguments.results.parent if arguments.results.name == "results.csv" else arguments.results
    labelled_run = read_labelled_run(run_directory, arguments.bundle)
    calibration = fit_calibration(labelled_run, arguments.acceptable, arguments.level, arguments.metric)

    from sigmadice.overlay.defaults import BundleDefaults  # Only this needs torch.

    complete_interrupted_save(arguments.bundle)
    defaults = BundleDefaults(arguments.bundle)
    defaults.check_weights(labelled_run.settings, run_directory)
    calibration_path = store_calibration(arguments.bundle, calibration, defaults.describe_run(labelled_run.settings))
    print(*describe_calibration(calibration), f"Stored in {calibration_path}", sep="\n")
    if calibration_path != arguments.bundle / DEFAULT_CALIBRATION_PATH:
        print(
            f"It applies only to runs with the settings of {run_directory}. "
            f"The bundle's default run keeps {DEFAULT_CALIBRATION_PATH}."
        )

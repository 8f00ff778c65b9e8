"""Run or resume a study of the effect of synthetic training data on a model's reliability."""

import argparse
import signal
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice study`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument(
        "study", type=Path, metavar="STUDY.yaml", help="the patient and synthetic data sets, and the settings"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory for the bundles, tables and report"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="validate the study, list its models, and estimate its time and disk space",
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the study and print its verdicts, or print the plan of a dry run.

    Args:
        arguments: The parsed command line.
    """
    # Handle SIGTERM as Ctrl-C, which also cancels the study's Slurm jobs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.dry_run:
        from sigmadice.study.dry_run import print_dry_run

        print_dry_run(arguments.study, arguments.out)
    else:
        from sigmadice.report.study.writer import format_study_outcome
        from sigmadice.study.runner import run_study

        print(format_study_outcome(run_study(arguments.study, arguments.out)))

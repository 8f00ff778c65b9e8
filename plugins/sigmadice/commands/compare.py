"""Train and score uncertainty methods side by side, on the same data and budget."""

import argparse
import signal
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice compare`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("config", type=Path, metavar="COMPARE.yaml", help="the data set, and optionally the methods")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory for the bundles, tables and report"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the comparison, and print the path of its report.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.compare.runner import run_comparison

    # Handle SIGTERM as Ctrl-C, which also cancels the comparison's Slurm jobs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Report: {run_comparison(arguments.config, arguments.out)}")

"""Measure saved predictions from any framework, one directory per pass or model."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice score`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="masks, probabilities or a run")
    parser.add_argument(
        "--as",
        dest="kind",
        choices=["passes", "models"],
        default="passes",
        help="what each directory contains (default: passes)",
    )
    parser.add_argument("--labels", type=Path, metavar="DIR", help="a directory of masks, or a data set")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")


def run(arguments: argparse.Namespace) -> None:
    """Measure the predictions, and write a run directory.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.runs.scoring import score_predictions

    score_predictions(arguments.directories, arguments.kind, arguments.labels, arguments.out)

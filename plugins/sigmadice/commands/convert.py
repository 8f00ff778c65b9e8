"""Write any readable data set as images, labels and cases.csv."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice convert`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("data", type=Path, metavar="DATA", help="a data set in any layout")
    parser.add_argument(
        "--structures", nargs="+", default=[], metavar="NAME", help="the structures that become classes 1, 2, ..."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")


def run(arguments: argparse.Namespace) -> None:
    """Convert the data set, and print its classes and notes.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.data.conversion import convert_dataset
    from sigmadice.data.layouts import read_dataset

    dataset = read_dataset(arguments.data, arguments.structures)
    convert_dataset(dataset, arguments.out)
    for number, name in dataset.class_names.items():
        print(f"Class {number}: {name}")
    for note in dataset.notes:
        print(f"Note: {note}")
    print(f"Wrote {len(dataset.cases):,} cases ({dataset.layout}) to {arguments.out}")

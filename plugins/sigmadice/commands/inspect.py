"""Summarise a data set and its problems, or audit a synthetic data set against a patient one."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice inspect`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("data", type=Path, metavar="DATA", help="a data set in any layout")
    parser.add_argument(
        "second_data", type=Path, nargs="?", metavar="OTHER", help="a synthetic or other data set to compare with"
    )
    parser.add_argument(
        "--structures", nargs="+", default=[], metavar="NAME", help="the structures that become classes 1, 2, ..."
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="the output directory (default: the working directory)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Print the summary, and write inspection.html and, for two data sets, near_duplicates.csv.

    Args:
        arguments: The parsed command line.

    Raises:
        InputError: If a data set cannot be listed, or another program's inspection.html would be replaced.
        SystemExit: With status 1, if a data set has problems.
    """
    from sigmadice.data.audit import audit_synthetic_data
    from sigmadice.data.inspection import inspect_dataset
    from sigmadice.data.layouts import read_dataset
    from sigmadice.data.near_duplicates import match_thumbnails, write_near_duplicates
    from sigmadice.errors import InputError
    from sigmadice.io.manifest import Manifest, format_foreign_file_error
    from sigmadice.report.inspection import format_inspection_summary, write_inspection
    from sigmadice.report.ownership import is_own_page
    from sigmadice.review.ood.features import compute_image_features

    page_path = arguments.out / "inspection.html"
    if page_path.exists() and not is_own_page(page_path):
        raise InputError(format_foreign_file_error(page_path))
    paths = filter(None, (arguments.data, arguments.second_data))
    datasets = [read_dataset(path, arguments.structures, check=False) for path in paths]
    is_pair = len(datasets) == 2
    compute_features = compute_image_features if is_pair else None
    inspections = [inspect_dataset(dataset, is_pair, compute_features) for dataset in datasets]
    near_duplicates = []
    audit = None
    if is_pair:
        audit = audit_synthetic_data(inspections[0].audit_input, inspections[1].audit_input)
        near_duplicates = match_thumbnails(inspections[0].thumbnails, inspections[1].thumbnails)
        with Manifest.load(arguments.out, "inspection").track_writes():
            write_near_duplicates(arguments.out, near_duplicates)
    print(format_inspection_summary(inspections, near_duplicates, audit))
    print(f"Contact sheet: {write_inspection(page_path, inspections, near_duplicates, audit)}")
    if any(inspection.problems for inspection in inspections):
        raise SystemExit(1)

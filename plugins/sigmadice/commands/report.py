"""Rebuild the statistics and the report from the tables in a directory."""

import argparse
import sys
from pathlib import Path

from sigmadice.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice report`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a study, run or comparison, or any directory with a results.csv"
    )
    parser.add_argument(
        "--margin", type=float, help="the smallest difference in Dice that is relevant (default: the study's, or 0.02)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Write the report that belongs to the directory's tables, and print its path.

    Args:
        arguments: The parsed command line.

    Raises:
        InputError: If the tables cannot be read, or `--margin` is given for a run or a comparison.
    """
    directory = arguments.directory
    is_run = (directory / "run.json").exists()
    is_comparison = (directory / "comparison.json").exists()
    if (is_run or is_comparison) and arguments.margin is not None:
        raise InputError(f"{directory}: is a run or a comparison, but --margin applies only to studies")
    if is_run:
        from sigmadice.report.ownership import track_report_files
        from sigmadice.report.worklist.writer import write_worklist
        from sigmadice.review.status import format_status_message
        from sigmadice.runs.reader import read_results

        status_message = format_status_message(read_results(directory))
        with track_report_files(directory):
            page_path = write_worklist(directory)
        print(status_message, file=sys.stderr)
        print(page_path)
    elif is_comparison:
        from sigmadice.report.comparison import write_comparison_report

        print(write_comparison_report(directory))
    else:
        from sigmadice.report.study import write_study_report

        print(write_study_report(directory, arguments.margin))

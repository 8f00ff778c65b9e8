"""Run a small study on simulated mammograms, and print its verdict."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice demo`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("sigmadice-demo"),
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="selects the simulated cases (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    """Simulate the data, run the study, and print its verdict and the path of its report.

    Args:
        arguments: The parsed command line.
    """
    print(
        "All data of this study are simulated. Denser breasts at a low dose are the 15 patients and the test set,\n"
        "and fattier breasts with smooth masses are the synthetic data. It shows the tool, not a clinical result.",
        flush=True,
    )
    from sigmadice.report.study.writer import format_study_outcome
    from sigmadice.study.demo import write_demo
    from sigmadice.study.runner import run_study

    print(format_study_outcome(run_study(write_demo(arguments.out, arguments.seed), arguments.out)))

"""Add uncertainty to any MONAI bundle, and print the command that runs it."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice attach`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="the bundle's directory")
    parser.add_argument("--sampler", default="auto", help="auto, or any of ensemble, dropout, sde and tta joined by +")
    parser.add_argument("--passes", type=int, default=20, metavar="N", help="stochastic passes per case (default: 20)")
    parser.add_argument(
        "--checkpoints",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="the weights of all members of an ensemble",
    )
    parser.add_argument(
        "--classes",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the classes to measure, by name or number (default: all)",
    )
    parser.add_argument(
        "--config", default="inference", help="the config that the overlay extends (default: inference)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Write the overlay config, and print the command that runs it.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.overlay.attachment import attach_overlay

    run_command = attach_overlay(
        arguments.bundle,
        arguments.sampler,
        arguments.passes,
        arguments.checkpoints,
        arguments.classes,
        arguments.config,
    )
    print(run_command)

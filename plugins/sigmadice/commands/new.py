"""Create an untrained bundle from a template."""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice new`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("kind", choices=["unet", "sde_unet"], help="the bundle's network")
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")


def run(arguments: argparse.Namespace) -> None:
    """Write the bundle, and print the command that trains it.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.bundle.template import write_bundle

    write_bundle(arguments.kind, arguments.directory, {})
    config = shlex.quote(str(arguments.directory / "configs/train.json"))
    root = shlex.quote(str(arguments.directory))
    print(f"Train it with:\npython -m monai.bundle run --config_file {config} --bundle_root {root} --dataset_dir DATA")

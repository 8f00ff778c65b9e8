"""The `sigmadice` command. Each module of `sigmadice.commands` is one subcommand."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

from sigmadice import __version__, commands
from sigmadice.errors import exit_on_input_error

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT


def build_parser() -> argparse.ArgumentParser:
    """Build the argument parser. This imports neither torch nor MONAI.

    Returns:
        The parser. Its result has the selected command's function as `run`.
    """
    parser = argparse.ArgumentParser(prog="sigmadice", description="Uncertainty for medical image segmentation.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}")
        subparser = subparsers.add_parser(module.name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command.

    Args:
        argv: The arguments after the program name. By default, those of the process.

    Raises:
        SystemExit: If the arguments or the input are invalid, or the user interrupts the command.
    """
    arguments = build_parser().parse_args(argv)
    try:
        with exit_on_input_error():
            arguments.run(arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_EXIT_STATUS) from None

"""Package a trained bundle as a verified archive for the MONAI model zoo."""

import argparse
from pathlib import Path

METADATA_FIELDS = ("name", "version", "authors", "description", "data_source")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice package`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="the bundle's directory")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--results", type=Path, metavar="DIR", help="a run of its evaluate config, for the model card")
    parser.add_argument("--name", help="the name of the package (default: that of the bundle's directory)")
    parser.add_argument("--license", type=Path, metavar="FILE", help="a replacement for the bundle's LICENSE")
    parser.add_argument("--data-license", type=Path, metavar="FILE", help="the licence of the training data")
    metadata_group = parser.add_argument_group("overrides of configs/metadata.json")
    metadata_group.add_argument("--version", metavar="X.Y.Z")
    for field in ("authors", "description", "data-source"):
        metadata_group.add_argument(f"--{field}", metavar="TEXT")


def run(arguments: argparse.Namespace) -> None:
    """Write the archive, and print its notes and path.

    Args:
        arguments: The parsed command line.
    """
    from sigmadice.zoo.packaging import package_bundle

    overrides = {field: getattr(arguments, field) for field in METADATA_FIELDS}
    licence_paths = {"LICENSE": arguments.license, "docs/data_license.txt": arguments.data_license}
    name = arguments.name or arguments.bundle.resolve().name
    archive_path, notes = package_bundle(
        arguments.bundle, arguments.out, name, arguments.results, overrides, licence_paths
    )
    print(*notes, f"Packaged: {archive_path}", sep="\n")

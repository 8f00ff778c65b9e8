"""Write a data set of simulated mammograms, each with one labelled mass."""

import argparse
from dataclasses import fields
from pathlib import Path

from sigmadice.data.simulator.settings import DENSITIES, SHAPES, SimulationSettings

# The metavar and help text of each field of `SimulationSettings`.
SCALAR_OPTIONS = {
    "size": ("PX", "side length of an image"),
    "field": ("MM", "side length of the detector"),
    "seed": ("S", "random seed"),
}
SAMPLED_OPTIONS = {
    "breast_density": ("CLASS", ", ".join(DENSITIES)),
    "lesion_shape": ("SHAPE", ", ".join(SHAPES)),
    "lesion_size": ("MM", "nominal radius of the mass"),
    "lesion_density": ("RATIO", "attenuation of the mass relative to glandular tissue"),
    "dose": ("PERCENT", "exposure relative to the standard one"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `sigmadice simulate`.

    Args:
        parser: The command's parser.
    """
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--cases", type=int, required=True, metavar="N", help="number of images")
    for name, (metavar, description) in SCALAR_OPTIONS.items():
        default = getattr(SimulationSettings, name)
        help_text = f"{description} (default: {default:g})"
        parser.add_argument(f"--{name}", type=type(default), default=default, metavar=metavar, help=help_text)
    sampled_group = parser.add_argument_group("sampled parameters", "Each case samples one of the listed values.")
    for name, (metavar, description) in SAMPLED_OPTIONS.items():
        default = getattr(SimulationSettings, name)
        value_type = type(default[0])
        default_text = "all" if value_type is str else " ".join(f"{value:g}" for value in default)
        help_text = f"{description} (default: {default_text})"
        option = "--" + name.replace("_", "-")
        sampled_group.add_argument(option, type=value_type, nargs="+", default=default, metavar=metavar, help=help_text)


def run(arguments: argparse.Namespace) -> None:
    """Write the simulated data set.

    Args:
        arguments: The parsed command line.
    """
    values = {field.name: getattr(arguments, field.name) for field in fields(SimulationSettings)}
    values.update({name: tuple(values[name]) for name in SAMPLED_OPTIONS})
    settings = SimulationSettings(**values)

    from sigmadice.data.simulator.dataset import write_simulation

    write_simulation(arguments.out, settings, arguments.cases)
    print(f"Wrote {arguments.cases} simulated mammograms to {arguments.out}")

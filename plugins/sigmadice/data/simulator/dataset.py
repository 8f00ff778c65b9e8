"""A simulated data set on disk, and the record that marks it as simulated."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from sigmadice import __version__
from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import write_image
from sigmadice.data.simulator.mammogram import simulate_case
from sigmadice.data.simulator.settings import SimulationSettings
from sigmadice.errors import InputError
from sigmadice.io.files import create_output_directory, read_json, write_json
from sigmadice.io.tables import write_table
from sigmadice.io.versions import FORMAT_VERSIONS, check_format_version

_RECORD_FILENAME = "simulation.json"
_MAX_CASE_COUNT = 1_000_000


def write_simulation(output_directory: Path, settings: SimulationSettings, case_count: int) -> None:
    """Write `images/`, `labels/` (0/255), `cases.csv` with the drawn parameters as subgroups, and `simulation.json`.

    Args:
        output_directory: a new or empty directory, which is created atomically.
        settings: the distribution of cases, and the seed.
        case_count: the number of cases.

    Raises:
        InputError: if `case_count` is out of range, or `output_directory` is not empty.
    """
    if not 1 <= case_count <= _MAX_CASE_COUNT:
        raise InputError(f"the number of cases must be from 1 to {_MAX_CASE_COUNT:,}, not {case_count}")
    with create_output_directory(output_directory) as directory:
        rows = []
        for index in tqdm(range(case_count), desc="Simulating", unit="image", leave=False, disable=None):
            mammogram = simulate_case(settings, index)
            name = f"sim{settings.seed}_{index:06}"
            row = {"image": f"images/{name}.png", "label": f"labels/{name}.png", "patient": name}
            for column, pixels in ("image", mammogram.image), ("label", mammogram.label * np.uint8(255)):
                write_image(directory / row[column], Image(pixels[None], np.eye(4), in_mm=False))
            rows.append(row | mammogram.parameters)
        write_table(directory / "cases.csv", pd.DataFrame(rows))
        record = {"format": FORMAT_VERSIONS["simulation"], "version": __version__, "cases": case_count}
        write_json(directory / _RECORD_FILENAME, record | asdict(settings))


def read_simulation(dataset_path: Path) -> dict[str, Any] | None:
    """Read the settings that a data set was simulated with.

    Args:
        dataset_path: the data set's directory, or its table.

    Returns:
        The content of `simulation.json`, or None if sigmadice did not simulate the data set.

    Raises:
        InputError: if the file is not valid JSON, or has a newer format.
    """
    directory = dataset_path if dataset_path.is_dir() else dataset_path.parent
    path = directory / _RECORD_FILENAME
    if not path.is_file():
        return None
    record = read_json(path)
    if not isinstance(record, dict) or not {"format", "seed", "lesion_size"} <= record.keys():
        return None
    return check_format_version(record, "simulation", path)

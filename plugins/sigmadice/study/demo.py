"""A small study in which the patient, synthetic and test data sets are all simulated."""

from dataclasses import replace
from pathlib import Path

from sigmadice.data.simulator.dataset import read_simulation, write_simulation
from sigmadice.data.simulator.settings import SimulationSettings
from sigmadice.errors import InputError
from sigmadice.io.files import write_atomically
from sigmadice.jobs.store import remove_partial_files

_PATIENT_SIMULATION = SimulationSettings(size=128, breast_density=("scattered", "heterogeneous"), dose=(40.0,))
_SYNTHETIC_SIMULATION = SimulationSettings(
    size=128, breast_density=("fatty", "scattered"), lesion_shape=("round", "lobulated")
)
# The settings and the case count of each data set.
SIMULATIONS = {
    "patient": (_PATIENT_SIMULATION, 15),
    "synthetic": (_SYNTHETIC_SIMULATION, 100),
    "test": (_PATIENT_SIMULATION, 80),
}
STUDY_YAML = """\
# The demo's study: a site with 15 labelled patients. All data sets are simulated: no patient's image is in it.
patient: data/patient
synthetic: data/synthetic
test: data/test
scenarios: [addition]
levels: [500, 1000]
folds: 4
seeds: [0, 1]
crop: 32
passes: 5
train: {steps: 180, batch_size: 8}
"""


def write_demo(output_directory: Path, seed: int = 0) -> Path:
    """Write the demo's study file and data sets, unless they exist.

    Args:
        output_directory: an empty directory, or that of an earlier demo.
        seed: selects the simulated cases.

    Returns:
        The path of the study file.

    Raises:
        InputError: if `output_directory` holds other files or the data of another seed, or `seed` is out of range.
    """
    simulations = {
        name: (replace(settings, seed=len(SIMULATIONS) * seed + index), case_count)
        for index, (name, (settings, case_count)) in enumerate(SIMULATIONS.items(), 1)
    }
    study_path = output_directory / "demo.yaml"
    if not study_path.exists():
        if output_directory.is_file() or any(output_directory.glob("[!.]*")):
            raise InputError(f"{output_directory}: already exists and is not empty; choose a new directory")
        with write_atomically(study_path) as partial_path:
            partial_path.write_text(STUDY_YAML, encoding="utf-8")
    data_directory = output_directory / "data"
    for name, (settings, case_count) in simulations.items():
        if not (data_directory / name).exists():
            remove_partial_files(data_directory, name)
            write_simulation(data_directory / name, settings, case_count)
        elif (stored := read_simulation(data_directory / name)) and stored["seed"] != settings.seed:
            raise InputError(f"{output_directory}: holds the demo of another --seed; choose a new directory")
    return study_path

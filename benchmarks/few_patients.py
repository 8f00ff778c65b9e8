"""Write the study of docs/study.md with few patients: 30 to train on, and all others as its external test set."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

PATIENT_COUNT = 30
STUDY_SETTINGS = {
    "patient": "patient.csv",
    "test": "test.csv",
    "scenarios": ["addition"],
    "levels": [1000],
    "strategies": ["joint", "balanced", "pretrain"],
    "folds": 5,
    "seeds": [0],
    "crop": 64,
    "passes": 4,
    "train": {"steps": 400},
}


def main() -> None:
    """Write few.yaml and its tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("patient", "synthetic", "output_directory"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True)
    cases = pd.read_csv(arguments.patient / "cases.csv", dtype=str)
    for column in ("image", "label"):
        cases[column] = [arguments.patient.resolve() / path for path in cases[column]]
    patients = np.random.default_rng(0).choice(sorted(set(cases["patient"])), PATIENT_COUNT, replace=False)
    is_selected = cases["patient"].isin(patients)
    cases[is_selected].to_csv(output_directory / "patient.csv", index=False)
    cases[~is_selected].to_csv(output_directory / "test.csv", index=False)
    settings = STUDY_SETTINGS | {"synthetic": str(arguments.synthetic.resolve())}
    (output_directory / "few.yaml").write_text(yaml.safe_dump(settings))


if __name__ == "__main__":
    main()

"""Patient lesions without a synthetic counterpart, and the audit of `sigmadice inspect`."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.cli import main
from sigmadice.data.audit import AuditInput, audit_synthetic_data
from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.counterparts import tabulate_unmatched_lesions


def create_lesions(count, seed):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "class": generator.choice(["cyst", "mass"], count),
            "diameter": generator.uniform(5, 20, count),
            "contrast": generator.uniform(0, 1, count),
            "patient": generator.integers(count // 4, size=count),
        }
    )


def has_counterpart(lesion, candidates):
    return any(
        other["class"] == lesion["class"]
        and 0.8 <= other["diameter"] / lesion["diameter"] <= 1.25
        and abs(other["contrast"] - lesion["contrast"]) <= 0.1
        for other in candidates
    )


def test_unmatched_counts_match_loops():
    patient = create_lesions(60, 0)
    synthetic = create_lesions(40, 1)
    subgroups = pd.DataFrame({"view": ["CC", "MLO", ""] * 20, "age": map(str, range(20, 80))})
    rows = tabulate_unmatched_lesions(patient, synthetic, subgroups, "mm")
    lesions = patient.to_dict("records")
    is_unmatched = np.array([not has_counterpart(lesion, synthetic.to_dict("records")) for lesion in lesions])
    is_unique = np.array(
        [
            not has_counterpart(lesion, [other for other in lesions if other["patient"] != lesion["patient"]])
            for lesion in lesions
        ]
    )
    selections = {
        "All lesions": [np.ones(60, bool)],
        "Class": [patient["class"] == name for name in ("cyst", "mass")],
        "Diameter (mm)": np.split(np.argsort(patient["diameter"].to_numpy()), 4),
        "Contrast (SDs)": np.split(np.argsort(patient["contrast"].to_numpy()), 4),
        "view": [subgroups["view"] == name for name in ("CC", "MLO")],
        "age": np.split(np.arange(60), 4),
    }
    assert [
        (row["variable"], row["lesion_count"], row["unmatched_count"], row["reference_unmatched_count"]) for row in rows
    ] == [
        (variable, len(is_unmatched[selection]), is_unmatched[selection].sum(), is_unique[selection].sum())
        for variable, levels in selections.items()
        for selection in levels
    ]
    assert rows[-1]["level"] == "65 to 79"


def create_audit_input(class_names, diameters, mm_per_pixel):
    """Return one image with a lesion of each label value 1, 2, ..."""
    cases = (Case("case", "patient", ImageSource(())),)
    lesions = pd.DataFrame({"image_index": 0, "label_value": range(1, len(diameters) + 1), "diameter_px": diameters})
    lesions = lesions.assign(diameter_mm=lesions["diameter_px"] * mm_per_pixel, contrast=1.0)
    return AuditInput(DataSet(None, "", cases, class_names=class_names), cases, pd.DataFrame(), lesions)


@pytest.mark.parametrize(
    ("class_names", "diameters", "mm_per_pixel", "expected_unit", "expected_count"),
    [
        ({1: "Mass", 2: "Cyst"}, [20, 5], 1, "mm", 0),
        ({1: "mass", 2: "cyst"}, [5, 20], 1, "mm", 2),
        ({1: "Mass"}, [20], 1, "mm", 1),
        ({}, [10, 40], 0.5, "mm", 0),
        ({}, [5, 20], np.nan, "px", 0),
        ({}, [], 1, "mm", 2),
    ],
)
def test_classes_and_units_are_aligned(class_names, diameters, mm_per_pixel, expected_unit, expected_count):
    patient = create_audit_input({1: "cyst", 2: "mass"}, [5, 20], 1)
    audit = audit_synthetic_data(patient, create_audit_input(class_names, diameters, mm_per_pixel))
    assert (audit["unit"], audit["unmatched"][0]["unmatched_count"]) == (expected_unit, expected_count)


def write_discs(directory, radii, seed, has_labels=True):
    generator = np.random.default_rng(seed)
    for index, radius in enumerate(radii):
        mask = np.hypot(*np.ogrid[-12:12, -12:12]) < radius
        arrays = {"images": generator.integers(0, 50, mask.shape) + 100 * mask, "labels": 255 * mask}
        for name in arrays if has_labels else ["images"]:
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(arrays[name].astype(np.uint8)).save(directory / name / f"{index}.png")
    return str(directory if has_labels else directory / "images")


def test_inspect_reports_the_missing_lesion_size(tmp_path, capsys):
    patient = write_discs(tmp_path / "patient", [4, 8] * 10, 0)
    main(["inspect", patient, write_discs(tmp_path / "synthetic", [8] * 10, 1), "--out", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if "without a counterpart" in line).split()[-2] == "50%"
    assert (tmp_path / "inspection.html").read_text().count("Fidelity (density)") == 2


def test_inspect_audits_data_sets_without_labels(tmp_path, capsys):
    paths = [write_discs(tmp_path / str(seed), [4, 8], seed, has_labels=False) for seed in (0, 1)]
    main(["inspect", *paths, "--out", str(tmp_path)])
    assert "too few to compare" in capsys.readouterr().out

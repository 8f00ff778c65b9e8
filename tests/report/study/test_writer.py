"""The files that a study's report consists of."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.io.files import sanitize_filename
from sigmadice.io.tables import write_table

# A case and source name that needs escaping in HTML, in LaTeX, in matplotlib and in file names.
MARKUP_NAME = "<b>$\\x$"
AUDIT = {
    "images": None,
    "lesions": {name: {"synthetic": [0.37, 0.3, 0.4], "reference": [1, 1, 1]} for name in ("density", "coverage")},
    "unmatched": [
        {
            "variable": "view",
            "level": MARKUP_NAME,
            "lesion_count": 8,
            "unmatched_count": 6,
            "reference_unmatched_count": 0,
        }
    ],
    "unit": "mm",
    "neighbour_count": 5,
    "max_diameter_ratio": 1.25,
    "max_contrast_difference": 0.1,
}


@pytest.fixture
def complete_study_results(simulate_results, tmp_path):
    """A results table, with all other files of its study written to `tmp_path`.

    The source "near" resembles the patient images and raises Dice. The source `MARKUP_NAME` differs and lowers it.
    """
    rng = np.random.default_rng(0)
    table = simulate_results({(50, 0): -0.05, (100, 50, "near"): 0.05, (100, 50, MARKUP_NAME): -0.05}, patient_count=20)
    table["case"] = table["case"].replace("c0", MARKUP_NAME)
    table = table.assign(
        sigma_dice=(1 - table["dice"]) / 4, agreement=table["dice"], dice_deterministic=0.5, label_volume=9
    )

    models = table[["p", "q", "source", "split", "seed"]].drop_duplicates()
    trainings = models.assign(n_patient=models["p"] * 2, n_synthetic=models["q"], bundle="b")
    write_table(tmp_path / "trainings.csv", trainings)

    curves = models.merge(pd.DataFrame({"step": [25, 50, 75, 100]}), how="cross")
    curves["validation_dice"] = np.where(curves["p"] == 50, 0.5 + curves["step"] / 1000, 0.5)
    write_table(tmp_path / "curves.csv", curves)

    passes = table.merge(pd.DataFrame({"pass": range(4)}), how="cross")
    passes["dice"] = passes["pass"] / 4 + passes["q"] / 1000 + passes["seed"] / 100
    write_table(tmp_path / "passes.csv", passes)

    case_names = table["case"].unique()
    inputs = [
        pd.DataFrame(
            {"source": source, "case": case_names, "modality": "MG", "mean": rng.normal(centre, 1, len(case_names))}
        )
        for source, centre in [(None, 0), ("near", 0), (MARKUP_NAME, 3)]
    ]
    write_table(tmp_path / "inputs.csv", pd.concat(inputs))

    for directory_name, preview_names in {"split0": case_names[:10], "passes": [MARKUP_NAME]}.items():
        directory = tmp_path / "previews" / directory_name
        directory.mkdir(parents=True)
        for name in preview_names:
            Image.new("L", (8, 8)).save(directory / f"{sanitize_filename(name)}.jpg")

    description = {
        "format": 1,
        "settings": {"margin": 0.03, "crop": 64, "passes": 4, "seeds": [0, 1, 2], "train": {"steps": 100}},
        "data": {"patient": {"digest": "abcdef0123456789", "cases": 300, "patients": 150, "simulated": False}},
        "versions": {"monai": "1.6.0"},
        "subgroups": [],
        "audit": {"near": AUDIT, MARKUP_NAME: AUDIT},
    }
    (tmp_path / "study.json").write_text(json.dumps(description))
    return table


def test_complete_study_fills_every_section(complete_study_results, write_report, tmp_path):
    summary = write_report(complete_study_results, draw_figures=True)
    html = (tmp_path / "report.html").read_text()
    assert MARKUP_NAME not in html
    assert "&lt;b&gt;$\\x$" in html
    assert "lesion location given" in html
    assert "lesion location given" in (tmp_path / "models.csv").read_text()
    # Every image is embedded: nine plots, eight gallery previews, and one preview of passes.
    assert html.count('src="') == html.count('src="data:') == 9 + 8 + 1
    assert all((tmp_path / relative_path).stat().st_size for relative_path in summary["files"])
    assert all(text in html for text in ("Fidelity and coverage: near", ">0.37 <", "width: 75.0%"))
    assert summary["margin"] == 0.03
    assert all(text in summary["methods"] for text in ("abcdef012345", "steps 100", "monai 1.6.0"))
    assert [model["p"] for model in summary["still_improving"]] == [50] * 5
    assert (summary["one_case"]["case"], summary["one_case"]["passes"]) == (MARKUP_NAME, [0, 0.25, 0.5, 0.75])
    assert summary["gallery"]["most"][-1]["agreement"] > summary["gallery"]["least"][-1]["agreement"]
    far_source, near_source = summary["distances"]
    assert near_source["distance"]["high"] < far_source["distance"]["low"]
    assert far_source["benefit"]["high"] < 0 < near_source["benefit"]["low"]
    assert (summary["worth"]["unit"], summary["worth"]["pool"]) == ("patient images", 200)


@pytest.mark.parametrize("effects", [{}, {(50, 100): 0}])
def test_study_of_one_patient_and_one_seed_gets_a_report(simulate_results, write_report, tmp_path, effects):
    summary = write_report(simulate_results(effects, patient_count=1, models=[(0, 0)]), draw_figures=True)
    assert summary["mixes"][0]["dice_mean"]["low"] is None
    assert "nan" not in (tmp_path / "report.html").read_text().split()


def test_report_command_imports_neither_torch_nor_monai(simulate_results, tmp_path):
    simulate_results({(100, 50): 0}, patient_count=4).to_csv(tmp_path / "results.csv", index=False)
    script = "import sys; from sigmadice.cli import main; main(); print({'torch', 'monai'} & set(sys.modules))"
    process = subprocess.run(
        [sys.executable, "-c", script, "report", tmp_path], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == [str(tmp_path / "report.html"), "set()"]


def test_rebuild_removes_only_its_own_stale_files(simulate_results, write_report, tmp_path):
    table = simulate_results({(100, 50): 0})
    tables_directory = tmp_path / "tables"
    write_report(table.assign(label_volume=table["case"].str[1:].astype(int) + 1))
    (tables_directory / "user_table.csv").touch()
    previous_paths = set(tables_directory.iterdir())
    write_report(table)
    assert previous_paths - set(tables_directory.iterdir()) == {tables_directory / "subgroups.csv"}

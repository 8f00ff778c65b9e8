import json
import re
import shutil

import pandas as pd
import pytest

from sigmadice.bundle.running import run_config
from sigmadice.cli import main
from sigmadice.study import demo
from sigmadice.study.dry_run import print_dry_run


def test_study_of_the_unet_bundle_writes_tables_and_reproducible_bundles(project, pool):
    report = project.run_study(levels=[100])
    assert "simulated" in report.read_text()
    results = pd.read_csv(project.output_directory / "results.csv")
    # 16 patients give 10 for training, 2 for validation and 4 for testing; and only patients are held out.
    assert results.groupby(["p", "part"]).size().to_dict() == {
        (p, part): count for p in (0, 100) for part, count in (("test", 4), ("validation", 2))
    }
    assert results.case.str.startswith("sim1_").all() and results.case.nunique() == 6
    assert len(pd.read_csv(project.output_directory / "passes.csv")) == 3 * len(results)
    assert pd.read_csv(project.output_directory / "inputs.csv").source.fillna("").value_counts().to_dict() == {
        "": 16,
        "synthetic": 12,
    }
    assert len(list(project.output_directory.glob("previews/split0/*.jpg"))) == 4 and any(
        project.output_directory.glob("previews/passes/*.jpg")
    )

    trainings = pd.read_csv(project.output_directory / "trainings.csv")
    assert trainings[["n_patient", "n_synthetic"]].values.tolist() == [[10, 0], [0, 10]]
    for row in trainings.itertuples():
        bundle = project.output_directory / row.bundle
        recorded = json.loads((bundle / "configs" / "metadata.json").read_text())["sigmadice"]
        assert (recorded["n_patient"], recorded["n_synthetic"]) == (row.n_patient, row.n_synthetic)
        content = b"".join(path.read_bytes() for path in bundle.rglob("*") if path.is_file())
        assert not re.search(rb"sim[12]_0|" + re.escape(project.directory.name.encode()), content)

    # A copy of the last bundle trains to the same weights from its own config, given only the data.
    bundle_copy = shutil.copytree(bundle, project.directory / "copy", ignore=shutil.ignore_patterns("models"))
    run_config(
        bundle_copy, "train", dataset_dir=project.directory / "patient", synthetic_dir=project.directory / "synthetic"
    )
    assert (bundle_copy / "models" / "model.pt").read_bytes() == project.read_weights()[bundle.name]


def test_dry_run_prints_models_and_costs_and_writes_nothing(project, capsys):
    print_dry_run(project.write_study_file(), project.output_directory)
    output = capsys.readouterr().out
    assert re.search(r"unet_p50_q50_split0_seed0 +5 +5 +to train", output)
    assert re.search(r"2 models: 0 finished, 2 to train\nTime: about \d+ .*\nDisk: about [\d.]+[kM]B", output)
    assert not project.output_directory.exists()


def test_demo_refuses_a_directory_that_is_not_empty(tmp_path):
    (tmp_path / "study.yaml").write_text("user content")
    with pytest.raises(SystemExit, match="not empty"):
        main(["demo", "--out", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["study.yaml"]


@pytest.mark.slow
def test_demo_states_that_it_is_simulated_and_can_be_rerun(tmp_path, pool, capsys, monkeypatch):
    monkeypatch.setattr(demo, "STUDY_YAML", re.sub(r"steps: \d+", "steps: 2", demo.STUDY_YAML).replace("[0, 1]", "[0]"))
    for _ in range(2):
        main(["demo", "--out", str(tmp_path)])
        output = capsys.readouterr().out
        assert (
            "simulated" in output
            and "addition: " in output
            and output.endswith(f"Report: {tmp_path / 'report.html'}\n")
        )
    assert len(pool.submitted_names) == 12
    with pytest.raises(SystemExit, match="another --seed"):
        main(["demo", "--out", str(tmp_path), "--seed", "1"])

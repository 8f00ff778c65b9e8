import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from sigmadice.errors import InputError
from sigmadice.jobs.store import lock_output_directory

BASELINE_NAME = "tiny_p100_q0_split0_seed0"
MIXED_NAME = "tiny_p50_q50_split0_seed0"


def rerun_study(project, pool, **settings):
    """Rerun the study, check its tables and weights against a new directory's, and return the trained models' names."""
    pool.submitted_names.clear()
    project.run_study(**settings)
    trained_names = list(pool.submitted_names)
    shutil.rmtree(project.directory / "fresh", ignore_errors=True)
    project.run_study("fresh", **settings)
    assert project.read_tables() == project.read_tables("fresh")
    assert project.read_weights() == project.read_weights("fresh")
    return trained_names


def modify_one_pixel(dataset_directory):
    path = sorted(dataset_directory.glob("images/*.png"))[0]
    image = Image.open(path)
    image.putpixel((0, 0), (image.getpixel((0, 0)) + 1) % 256)
    image.save(path)


def test_a_train_setting_in_upper_case_is_the_same_setting(mock_project, pool):
    mock_project.run_study(train={"steps": 3})
    mock_project.run_study(train={"STEPS": 3})
    assert pool.submitted_names == [BASELINE_NAME, MIXED_NAME]


def test_more_levels_and_seeds_train_only_what_is_new(mock_project, pool):
    mock_project.run_study()
    assert pool.submitted_names == [BASELINE_NAME, MIXED_NAME] and not list(
        mock_project.output_directory.rglob("*.pyc")
    )
    assert rerun_study(mock_project, pool, margin=0.05, workers=7) == []
    assert rerun_study(mock_project, pool, levels=[50, 100]) == ["tiny_p0_q100_split0_seed0"]
    assert rerun_study(mock_project, pool, seeds=[1, 0]) == ["tiny_p100_q0_split0_seed1", "tiny_p50_q50_split0_seed1"]


def test_changed_settings_retrain_and_changing_back_does_not(mock_project, pool):
    mock_project.run_study()
    assert rerun_study(mock_project, pool, train={"steps": 5}) == [BASELINE_NAME, MIXED_NAME]
    assert rerun_study(mock_project, pool) == []
    assert rerun_study(mock_project, pool, passes=4) == [BASELINE_NAME, MIXED_NAME]


def test_changed_data_retrains_the_models_that_saw_it(mock_project, pool):
    mock_project.run_study()
    modify_one_pixel(mock_project.directory / "synthetic")
    assert rerun_study(mock_project, pool) == [MIXED_NAME]
    modify_one_pixel(mock_project.directory / "patient")
    assert rerun_study(mock_project, pool) == [BASELINE_NAME, MIXED_NAME]


def test_a_changed_bundle_or_version_retrains(mock_project, pool, monkeypatch):
    mock_project.run_study()
    script_path = mock_project.directory / "tiny" / "scripts" / "code.py"
    script_path.write_text(script_path.read_text().replace("2**32", "2**33"))
    assert rerun_study(mock_project, pool) == [BASELINE_NAME, MIXED_NAME]
    monkeypatch.setattr("sigmadice.jobs.fingerprints.__version__", "99")
    assert rerun_study(mock_project, pool) == [BASELINE_NAME, MIXED_NAME]


def test_moving_directories_and_adding_a_source_keep_the_models(mock_project, pool):
    mock_project.run_study("elsewhere")
    (mock_project.directory / "elsewhere").rename(mock_project.output_directory)
    (mock_project.directory / "synthetic").rename(mock_project.directory / "moved")
    mock_project.simulate_dataset("second", seed=3, cases=12)
    assert rerun_study(mock_project, pool, synthetic={"old": "moved", "new": "second"}) == [
        "tiny_new_p50_q50_split0_seed0"
    ]
    assert set(pd.read_csv(mock_project.output_directory / "results.csv").source.fillna("")) == {"", "old", "new"}


def test_edited_subgroups_reach_the_tables_without_training(mock_project, pool):
    mock_project.run_study()
    table = (
        pd.read_csv(mock_project.directory / "patient" / "cases.csv")
        .drop(columns="view")
        .assign(site="=1+1", split="a")
    )
    table.to_csv(mock_project.directory / "patient" / "cases.csv", index=False)
    pool.submitted_names.clear()
    mock_project.run_study()
    results = pd.read_csv(mock_project.output_directory / "results.csv")
    assert pool.submitted_names == [] and "view" not in results
    assert (set(results.site), set(results.split), set(results.subgroup_split)) == ({"'=1+1"}, {0}, {"a"})


def test_data_that_changes_during_the_study_is_not_trained_on(mock_project, pool, monkeypatch):
    submit_job = pool.submit_job

    def submit_and_change_data(job):
        submit_job(job)
        if job.model.q:
            modify_one_pixel(mock_project.directory / "patient")

    monkeypatch.setattr(pool, "submit_job", submit_and_change_data)
    with pytest.raises(InputError, match="the data changed"):
        mock_project.run_study()
    assert list(mock_project.read_weights()) == [BASELINE_NAME]


def test_a_kill_at_any_rename_is_resumed_to_the_same_tables(mock_project, monkeypatch):
    """Every change to the directory is a rename, so a copy made before each is every state that a kill can leave."""
    mock_project.run_study(train={"steps": 9})
    snapshot_names = []

    def wrap_with_snapshot(rename):
        def snapshot_and_rename(source, target):
            if (
                mock_project.output_directory in Path(target).parents
                and ".partial" not in str(target)
                and "status" not in str(target)
            ):
                snapshot_names.append(
                    shutil.copytree(
                        mock_project.output_directory, mock_project.directory / f"killed{len(snapshot_names)}"
                    ).name
                )
            return rename(source, target)

        return snapshot_and_rename

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", wrap_with_snapshot(os.rename))
        patch.setattr(os, "replace", wrap_with_snapshot(os.replace))
        mock_project.run_study()
    assert len(snapshot_names) > 15
    for snapshot_name in snapshot_names:
        results_path = mock_project.directory / snapshot_name / "results.csv"
        assert (
            not results_path.exists()
            or results_path.read_text().splitlines() == mock_project.read_tables()["results.csv"]
        )
        mock_project.run_study(snapshot_name)
        assert (mock_project.read_tables(snapshot_name), mock_project.read_weights(snapshot_name)) == (
            mock_project.read_tables(),
            mock_project.read_weights(),
        )
        assert not list((mock_project.directory / snapshot_name).rglob(".partial-*"))


def test_a_failing_model_is_retried_and_does_not_lose_the_rest(mock_project, pool, monkeypatch):
    monkeypatch.setenv("FAIL_AT_P", "50")
    with pytest.raises(
        InputError, match=rf"(?s)1 of 3 models failed.*{MIXED_NAME}: MemoryError: out of memory \(see .*log.txt"
    ):
        mock_project.run_study(levels=[50, 100], retries=1)
    assert pool.submitted_names.count(MIXED_NAME) == 2
    assert set(pd.read_csv(mock_project.output_directory / "results.csv").p) == {100, 0}
    assert json.loads((mock_project.output_directory / "study.json").read_text())["failed"] == [MIXED_NAME]
    monkeypatch.delenv("FAIL_AT_P")
    assert rerun_study(mock_project, pool, levels=[50, 100]) == [MIXED_NAME]


def test_a_study_in_which_nothing_trains_stops_early(mock_project, pool, monkeypatch):
    monkeypatch.setenv("FAIL_AT_P", "100")
    with pytest.raises(InputError, match="no model could be trained.*out of memory"):
        mock_project.run_study(seeds=[0, 1, 2, 3, 4], retries=0)
    assert len(pool.submitted_names) == 3


def test_a_second_study_in_the_same_directory_is_refused(mock_project, pool):
    with (
        lock_output_directory(mock_project.output_directory),
        pytest.raises(InputError, match="another study is running"),
    ):
        mock_project.run_study()
    assert pool.submitted_names == []


def test_a_deleted_bundle_is_trained_again(mock_project, pool):
    mock_project.run_study()
    shutil.rmtree(mock_project.output_directory / "bundles" / MIXED_NAME)
    assert rerun_study(mock_project, pool) == [MIXED_NAME]


def test_foreign_files_survive_a_change_of_settings(mock_project):
    mock_project.run_study()
    shutil.copytree(
        mock_project.output_directory / "bundles" / MIXED_NAME, mock_project.output_directory / "bundles" / "my_copy"
    )
    foreign_paths = [
        mock_project.output_directory / name
        for name in ("notes.txt", "previews/split0/mine.jpg", "bundles/my_copy/mine.txt")
    ]
    for path in (*foreign_paths, mock_project.output_directory / "bundles" / MIXED_NAME / "remarks.txt"):
        path.write_text("user content")
    mock_project.run_study(train={"steps": 5}, splits=[1])
    assert all(path.read_text() == "user content" for path in foreign_paths)
    assert [path.name for path in mock_project.output_directory.glob("previews/split0/*")] == ["mine.jpg"]
    assert len(list(mock_project.output_directory.rglob("remarks.txt"))) == 1


def test_a_bundle_with_other_weights_is_neither_used_nor_overwritten(mock_project):
    mock_project.run_study()
    (mock_project.output_directory / "bundles" / MIXED_NAME / "models" / "model.pt").write_bytes(b"fine-tuned")
    with pytest.raises(InputError, match=f"{MIXED_NAME}: is not as this study left it"):
        mock_project.run_study()
    assert mock_project.read_weights()[MIXED_NAME] == b"fine-tuned"

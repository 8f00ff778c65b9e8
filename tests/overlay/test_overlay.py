"""`sigmadice attach`, and runs of a host bundle with its overlay."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read_files(directory, pattern="**/*"):
    return {path.relative_to(directory): path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


MIXED_PRECISION = {
    "evaluator#device": "cuda",
    "evaluator#amp": True,
    "network_def": "$torch.nn.Sequential(*@layers).cuda()",
}


@pytest.mark.parametrize("overrides", [{}, pytest.param(MIXED_PRECISION, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dropout", "sampler"), [(0.02, "dropout"), (0, "tta")])
def test_host_outputs_are_unchanged_and_results_describe_them(host, dropout, sampler, overrides):
    original_files = read_files(host.write_files(dropout=dropout).directory)
    plain_directory = host.run("plain", with_overlay=False, **overrides)
    host.attach_overlay()
    assert original_files.items() < read_files(host.directory).items()
    output_directory = host.run("out", report=True, previews=True, **overrides)
    assert len(read_files(plain_directory)) == 3
    assert read_files(plain_directory) == read_files(output_directory, "case*/*")
    results = pd.read_csv(output_directory / "results.csv")
    assert set(results["sampler"]) == {sampler}
    assert (results["volume_sd"] > 0).all()
    for row in results.to_dict("records"):
        mask = read_voxels(next((plain_directory / row["case"]).iterdir()))
        maps_directory = output_directory / "maps" / row["case"]
        class_mask = mask == {"dim": 1, "bright": 2}[row["class"]]
        assert row["volume"] == pytest.approx(2 * class_mask.sum())
        np.testing.assert_array_equal(read_voxels(maps_directory / "mask.nii.gz"), mask)
        assert compute_dice(read_voxels(maps_directory / f"probability_{row['class']}.nii.gz") > 0.5, class_mask) > 0.75
    assert "case02" in (output_directory / "report.html").read_text()


def test_cases_gives_a_labelled_run_without_the_hosts_own_list(host):
    host.write_files(datalist="$open('missing.json')").attach_overlay("--classes", "bright")
    output_directory = host.run("out", cases=str(host.data_directory))
    results = pd.read_csv(output_directory / "results.csv").sort_values("case")
    assert results[["class", "patient", "site"]].to_numpy().tolist()[1] == ["bright", "person0", "s1"]
    for case, dice in zip(results["case"], results["dice"], strict=True):
        label = read_voxels(host.data_directory / f"labels/{case}.nii.gz") == 2
        assert dice == pytest.approx(compute_dice(read_voxels(next((output_directory / case).iterdir())) == 2, label))


def test_overlapping_sigmoid_channels_are_each_a_class(host):
    postprocessing = [
        host.create_step("Activationsd", sigmoid=True),
        host.invert_step,
        host.create_step("AsDiscreted", threshold=0.5),
    ]
    host.write_files(postprocessing, channel_names=("all", "boxes", "core"), thresholds=(10, 90, 150)).attach_overlay()
    output_directory = host.run("out")
    volumes = pd.read_csv(output_directory / "results.csv").set_index(["case", "class"])["volume"]["case00"]
    mask = read_voxels(next((output_directory / "case00").iterdir()))
    assert volumes[["all", "boxes", "core"]].tolist() == pytest.approx(2 * mask.sum(axis=(0, 1, 2)))
    np.testing.assert_array_equal(read_voxels(output_directory / "maps/case00/mask_boxes.nii.gz"), mask[..., 1])


def test_each_pass_gets_the_hosts_discrete_steps(host):
    relabel_step = host.create_step("Lambdad", func="$lambda x: x * (x == 2) * 3")
    host.write_files([host.invert_step, host.create_step("AsDiscreted", argmax=True), relabel_step]).attach_overlay()
    results = pd.read_csv(host.run("out") / "results.csv")
    assert set(results["class"]) == {"bright"}
    assert (results["agreement"] > 0.9).all()


def test_checkpoint_paths_are_relative_to_the_bundle_root(host):
    host.write_files(dropout=0).save_weights(host.directory / "other.pt", (None, 100, 165))
    host.attach_overlay("--checkpoints", host.directory / "model.pt", host.directory / "other.pt")
    host.directory = host.directory.rename(host.directory.with_name("moved"))
    output_directory = host.run("out", maps=False)
    assert json.loads((output_directory / "run.json").read_text())["sampler"] == "ensemble"
    assert pd.read_csv(output_directory / "passes.csv").groupby(["case", "class"])["volume"].nunique().eq(2).all()


def test_corrupt_file_fails_only_its_case_and_equal_filenames_get_distinct_names(host, tmp_path):
    for directory, case in (("a", "case00"), ("b", "case01")):
        (tmp_path / "in" / directory).mkdir(parents=True)
        shutil.copy(host.data_directory / f"images/{case}.nii.gz", tmp_path / "in" / directory / "scan.nii.gz")
    (tmp_path / "in/a/bad.nii.gz").write_bytes(b"broken")
    host.write_files().attach_overlay()
    with pytest.raises(SystemExit, match=r"1 case\(s\) failed(?s:.*)bad.nii.gz"):
        host.run("out", dataset_dir=str(tmp_path / "in"))
    assert len(pd.read_csv(tmp_path / "out/failures.csv")) == 1
    for name, case in (("a_scan", "case00"), ("b_scan", "case01")):
        masks = (
            read_voxels(tmp_path / f"out/maps/{name}/mask.nii.gz"),
            read_voxels(host.data_directory / f"labels/{case}.nii.gz"),
        )
        assert compute_dice(*(mask == 2 for mask in masks)) > 0.8


def test_mistyped_override_and_an_empty_directory_are_errors(host, tmp_path):
    host.write_files().attach_overlay()
    with pytest.raises(SystemExit, match="unknown setting 'pases'; did you mean 'passes'"):
        host.run("out", pases=3)
    with pytest.raises(SystemExit, match="file list is empty"):
        host.run("out", dataset_dir=str(tmp_path / "nowhere"))


def test_printed_command_has_the_hosts_run_id(host, capsys):
    path = host.write_files().directory / "configs/inference.json"
    path.write_text(path.read_text().replace('"run":', '"evaluating":'))
    host.attach_overlay()
    assert capsys.readouterr().out.endswith(f"--bundle_root {host.directory} --run_id evaluating\n")


@pytest.mark.parametrize(
    ("config_overrides", "arguments", "message"),
    [
        ({"evaluator": {"_target_": "scripts.Detector"}}, [], "needs a SupervisedEvaluator"),
        ({"dropout": 0}, ["--sampler", "dropout"], "has no dropout"),
        ({}, ["--classes", "brihgt"], "did you mean 'bright'"),
        ({}, ["--checkpoints", "absent.pt"], "absent.pt: no such file"),
    ],
)
def test_unsupported_host_or_argument_is_refused_and_writes_no_overlay(host, config_overrides, arguments, message):
    with pytest.raises(SystemExit, match=message):
        host.write_files(**config_overrides).attach_overlay(*arguments)
    assert not (host.directory / "configs/uncertainty.json").exists()


@pytest.mark.parametrize("labelled", [False, True])
def test_host_that_loads_in_worker_processes_gives_the_same_files(host, labelled):
    host.write_files().attach_overlay()
    settings = {"cases": str(host.data_directory)} if labelled else {}
    serial = host.run("serial", **settings | {"dataloader#num_workers": 0})
    parallel = host.run("parallel", **settings | {"dataloader#num_workers": 2})
    assert len(read_files(serial, "case*/*")) == 3
    assert read_files(serial, "case*/*") == read_files(parallel, "case*/*")
    assert read_files(serial, "results.csv") == read_files(parallel, "results.csv")

"""Files that release 0.1.0 (commit 35c7c79) wrote must open, and give the numbers that they gave then.

`format1.tar.xz` comes from `write_fixtures.py`. Its `runs/` and `study/` hold the expected values.
"""

import json
import tarfile
from pathlib import Path

import monai.bundle
import nibabel
import numpy as np
import pandas as pd
import pytest

from sigmadice.cli import main
from sigmadice.io.versions import FORMAT_VERSIONS

RUN_SETTINGS = {"passes": 4, "progress": False, "previews": False, "report": False, "maps": False}
# The config names, and the data setting, of each stored bundle's run.
RUN_ARGUMENTS = {
    "unet": (["evaluate"], {"dataset_dir": "data/ct_test"}),
    "sde_unet": (["evaluate"], {"dataset_dir": "data/png_test"}),
    "host": (["inference", "uncertainty"], {"cases": "data/ct_test"}),
}
# float32 sums differ between processors by about 1e-6, which variances of nearly equal passes amplify.
TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[0, 1], ids=["this release", "after the next format"])
def format_increment(request, monkeypatch):
    for kind, version in FORMAT_VERSIONS.items():
        monkeypatch.setitem(FORMAT_VERSIONS, kind, version + request.param)


def run_bundle(bundle_name, output_directory, **settings):
    config_names, data_setting = RUN_ARGUMENTS[bundle_name]
    config_files = [f"{bundle_name}/configs/{name}.json" for name in config_names]
    settings = RUN_SETTINGS | data_setting | settings
    monai.bundle.run(config_file=config_files, bundle_root=bundle_name, output_dir=output_directory, **settings)


def assert_table_matches(path, expected, ignored_columns=()):
    expected = expected.drop(columns=list(ignored_columns), errors="ignore")
    pd.testing.assert_frame_equal(pd.read_csv(path)[expected.columns], expected, check_dtype=False, **TOLERANCES)


def assert_json_contains(actual, expected, key_path=""):
    """Compare every number, flag and null of `expected`. Keys may be added, and sentences reworded."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format"}:
            assert_json_contains(actual[key], expected[key], f"{key_path}/{key}")
    elif isinstance(expected, list) and not all(isinstance(item, str) for item in expected):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_json_contains(actual_item, expected_item, f"{key_path}/{index}")
    elif expected is None or isinstance(expected, bool):
        assert actual is expected, key_path
    elif not isinstance(expected, str | list):
        assert actual == pytest.approx(expected, rel=1e-6), key_path


@pytest.mark.parametrize("bundle_name", RUN_ARGUMENTS)
def test_calibrated_bundle_gives_the_released_tables(bundle_name, format_increment):
    run_bundle(bundle_name, "output")
    assert pd.read_csv("output/results.csv")["dice_lower"].notna().all()
    # Under dropout, format 1 stored `epistemic` as a variance. It is now a standard deviation for every sampler.
    ignored_columns = [] if bundle_name == "sde_unet" else ["epistemic"]
    for table_name in ("results", "passes", "lesions", "inputs"):
        expected = pd.read_csv(f"runs/{bundle_name}/{table_name}.csv")
        assert_table_matches(f"output/{table_name}.csv", expected, ignored_columns)


def test_rerun_into_a_stored_run_gives_the_released_maps():
    expected = {path: nibabel.load(path).get_fdata() for path in Path("runs/unet/maps").glob("*/*.nii.gz")}
    run_bundle("unet", "runs/unet", maps=True)
    assert len(expected) == 28
    for path, array in expected.items():
        np.testing.assert_allclose(nibabel.load(path).get_fdata(), array, atol=2**-13, err_msg=str(path))


@pytest.mark.parametrize("bundle_name", ["unet", "sde_unet"])
def test_stored_train_config_trains(bundle_name):
    weights_path = Path(bundle_name, "models/model.pt")
    released_weights = weights_path.read_bytes()
    settings = {"dataset_dir": "data/png_train", "steps": 2, "features": [4, 8], "amp": False, "progress": False}
    monai.bundle.run(
        config_file=f"{bundle_name}/configs/train.json", bundle_root=bundle_name, overwrite=True, **settings
    )
    assert weights_path.read_bytes() != released_weights
    run_bundle(bundle_name, "output", dataset_dir="data/png_test")
    assert len(pd.read_csv("output/results.csv")) == 4


@pytest.mark.parametrize("directory", ["runs/unet", "study"])
def test_report_gives_the_released_summary(directory, format_increment):
    summary_path = Path(directory, "summary.json")
    report_path = Path(directory, "report.html")
    expected = json.loads(summary_path.read_text())
    summary_path.unlink()
    report_path.unlink()
    main(["report", directory])
    assert_json_contains(json.loads(summary_path.read_text()), expected)
    assert "Dice" in report_path.read_text()


def test_stored_study_bundle_gives_its_rows():
    results = pd.read_csv("study/results.csv").query("q == 0 and split == 0 and seed == 0 and part == 'test'")
    (bundle_root,) = Path("study/bundles").glob("*q0_split0_seed0")
    settings = RUN_SETTINGS | {"dataset_dir": "data/png_train", "part": "test", "passes": 3, "output_dir": "output"}
    monai.bundle.run(config_file=f"{bundle_root}/configs/evaluate.json", bundle_root=str(bundle_root), **settings)
    assert_table_matches("output/results.csv", results[["case", "dice", "sigma_dice"]].reset_index(drop=True))


def test_newer_format_is_refused():
    settings_path = Path("runs/unet/run.json")
    settings_path.write_text(json.dumps(json.loads(settings_path.read_text()) | {"format": 99}))
    with pytest.raises(SystemExit, match="run.json: has format 99"):
        main(["report", "runs/unet"])

"""`sigmadice package`: the archive's layout, its privacy, its model card, and its predictions."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import zipfile

import monai.bundle
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import sigmadice
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.cli import main
from sigmadice.review.calibration import calibrate_bundle
from sigmadice.zoo.privacy import check_for_identifiers

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False, "passes": 3}
SMALL_MODEL_SETTINGS = {
    "steps": 40,
    "features": [4, 8],
    "batch_size": 8,
    "learning_rate": 0.03,
    "amp": False,
    "calibrate": False,
}
BUNDLE_KINDS = ["unet", pytest.param("sde_unet", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, write_blobs):
    directory = write_blobs(tmp_path_factory.mktemp("private"), 92, (16, 16), empty=[3, 10, 11, 20, 40, 41])
    # Labels that a model can match exactly are refused for calibration, so each loses one pixel.
    for index, path in enumerate(sorted((directory / "labels").iterdir())):
        label = np.array(Image.open(path))
        if label.any():
            label.flat[np.flatnonzero(label)[index % np.count_nonzero(label)]] = 0
            Image.fromarray(label).save(path)
    (directory / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "a*<b>"}}))
    return directory


@pytest.fixture(scope="module", params=BUNDLE_KINDS)
def bundle(request, tmp_path_factory, dataset_directory):
    """A trained and calibrated bundle, with local paths in its settings and patient tables inside it."""
    directory = tmp_path_factory.mktemp("private") / "boxes"
    write_bundle(
        request.param,
        directory,
        SMALL_MODEL_SETTINGS | {"dataset_dir": str(dataset_directory), "output_dir": str(directory / "eval/val")},
    )
    run_config(directory, "train", **QUIET_SETTINGS)
    run_config(
        directory,
        "evaluate",
        dataset_dir=dataset_directory,
        output_dir=directory / "eval/test",
        part="test",
        **QUIET_SETTINGS,
    )
    calibrate_bundle(directory / "eval/test", directory, acceptable=0.8, level=0.8)
    shutil.copy(dataset_directory / "cases.csv", directory / "docs")
    return directory


def run_package(bundle, output_directory, *options):
    main(["package", *map(str, [bundle, "--out", output_directory, *options])])
    (archive,) = output_directory.glob("*.zip")
    return archive


@pytest.fixture(scope="module")
def archive(bundle, tmp_path_factory):
    options = ["--results", bundle / "eval/test", "--version", "1.2.0", "--authors", "A lab"]
    return run_package(bundle, tmp_path_factory.mktemp("out"), *options, "--data-license", bundle / "LICENSE")


@pytest.fixture(scope="module")
def extracted_package(archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("extracted")
    shutil.unpack_archive(archive, directory)
    return directory / "boxes"


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "boxes")


def test_archive_has_the_zoo_layout_metadata_and_checksums(archive, extracted_package):
    assert archive.name == "boxes_v1.2.0.zip"
    assert archive.with_suffix(".zip.sha256").read_text().split() == [
        hashlib.sha256(archive.read_bytes()).hexdigest(),
        archive.name,
    ]
    checksums = {
        name: value for value, name in map(str.split, (extracted_package / "SHA256SUMS").read_text().splitlines())
    }
    files = [path for path in extracted_package.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
    assert checksums == {
        str(path.relative_to(extracted_package)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files
    }
    assert {"LICENSE", "docs/README.md", "docs/data_license.txt", "models/model.pt", "models/model.ts"} < set(checksums)
    metadata = json.loads((extracted_package / "configs/metadata.json").read_text())
    assert metadata["version"] in metadata["changelog"] and "sigmadice" in metadata["required_packages_version"]
    assert metadata["copyright"] == "Copyright (c) A lab"


def test_archive_contains_no_patient_id_digest_or_path(bundle, dataset_directory, extracted_package):
    digests = re.findall(r"[0-9a-f]{32}", (bundle / "models/digests.json").read_text())
    assert len(digests) == 92
    contents = {path.name: path.read_bytes() for path in extracted_package.rglob("*") if path.is_file()}
    for name in ("model.pt", "model.ts"):
        with zipfile.ZipFile(extracted_package / "models" / name) as model_archive:
            contents |= {member: model_archive.read(member) for member in model_archive.namelist()}
    identifiers = [
        *digests,
        "private",
        sigmadice.__path__[0],
        "site-packages",
        str(dataset_directory.parent),
        "/sigmadice-",
    ]
    pattern = re.compile("|".join([r"person\d", r"case\d\d", *map(re.escape, identifiers)]).encode())
    assert [name for name, content in contents.items() if pattern.search(content)] == []


def test_packaged_calibration_describes_no_single_image(bundle, extracted_package):
    original = json.loads((bundle / "models/review_calibration.json").read_text())
    packaged = json.loads((extracted_package / "models/review_calibration.json").read_text())
    examples = original["reference"]["channels"][""]["texture"]["examples"]
    (pooled,) = packaged["reference"]["channels"][""]["texture"]["examples"]
    assert pooled == pytest.approx(np.mean(examples, axis=0), abs=0.006) and pooled not in examples
    assert packaged["bounds"] == original["bounds"]
    for original_trial, packaged_trial in zip(original["trials"], packaged["trials"], strict=True):
        assert (
            packaged_trial["value"] == round(packaged_trial["value"], 2)
            and -1e-9 <= original_trial["value"] - packaged_trial["value"] < 0.01
        )


def test_model_card_reports_the_results_of_the_runs(bundle, extracted_package):
    card = (extracted_package / "docs/README.md").read_text()
    rows = [line.split(" | ") for line in card.splitlines() if line.startswith(r"| a\*\<b\> |")]
    for row, part in zip(rows, ("test", "val"), strict=True):
        results = pd.read_csv(bundle / "eval" / part / "results.csv").query("label_volume > 0")
        expected = [len(results), results["dice"].mean(), results["dice"].std(), results["sigma_dice"].mean()]
        assert [float(row[column]) for column in (1, 2, 5, 6)] == pytest.approx(expected, abs=6e-4)
    assert json.loads((extracted_package / "configs/metadata.json").read_text())["eval_metrics"][
        "mean_dice"
    ] == pytest.approx(float(rows[0][2]), abs=6e-4)
    assert "| D(100,0) | 56 | 0 |" in card and "Calibrated on 22 cases of 11 patients, level 0.8" in card


def test_extracted_package_predicts_like_the_bundle(bundle, extracted_package, dataset_directory, tmp_path):
    image = torch.randn(2, 1, 16, 24, generator=torch.Generator().manual_seed(1))
    original = monai.bundle.load("boxes", bundle_dir=bundle.parent).eval()
    loaded = monai.bundle.load("boxes", bundle_dir=extracted_package.parent).eval()
    assert torch.equal(loaded(image), original(image))
    assert torch.allclose(torch.jit.load(extracted_package / "models/model.ts")(image), original(image), atol=1e-5)
    tables = []
    for name, directory in (("a", bundle), ("b", extracted_package)):
        run_config(
            directory,
            "inference",
            dataset_dir=dataset_directory,
            output_dir=tmp_path / name,
            limit=4,
            maps=False,
            **QUIET_SETTINGS,
        )
        tables.append(pd.read_csv(tmp_path / name / "results.csv", index_col="case").sort_index())
    columns = ["volume", "agreement", "epistemic", "dice_predicted", "dice_lower"]
    pd.testing.assert_frame_equal(tables[0][columns], tables[1][columns])
    run_config(
        extracted_package,
        "evaluate",
        dataset_dir=dataset_directory,
        output_dir=tmp_path / "c",
        limit=2,
        **QUIET_SETTINGS,
    )
    assert pd.read_csv(tmp_path / "c/results.csv")["dice"].count() == 2
    assert "no record of its training images" in (tmp_path / "c/run.json").read_text()


@pytest.mark.slow
def test_package_passes_monai_verification_and_export(extracted_package, tmp_path):
    directory = shutil.copytree(extracted_package, tmp_path / "boxes")
    (directory / "models/model.ts").unlink()
    files = ["--meta_file", "configs/metadata.json", "--config_file", "configs/inference.json"]
    for command in ("verify_net_in_out", "ckpt_export"):
        subprocess.run(
            [sys.executable, "-m", "monai.bundle", command, "network_def", *files], cwd=directory, check=True
        )
    assert (directory / "models/model.ts").is_file()


def test_model_card_states_missing_measurements_and_calibration(bundle_copy, tmp_path, capsys):
    (bundle_copy / "models/review_calibration.json").unlink()
    measurements_path = bundle_copy / "docs/measurements.json"
    measurements_path.write_text(json.dumps(json.loads(measurements_path.read_text()) | {"weights": "others"}))
    with zipfile.ZipFile(run_package(bundle_copy, tmp_path / "out")) as zip_file:
        card = zip_file.read("boxes/docs/README.md").decode()
    assert "**Not measured.**" in card and "**Not calibrated.**" in card
    stdout = capsys.readouterr().out
    assert "--results" in stdout and "docs/cases.csv" in stdout
    with pytest.raises(SystemExit, match="already exists"):
        run_package(bundle_copy, tmp_path / "out")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("modify_bundle", "options", "message"),
    [
        (
            lambda root: update_json(root / "eval/test/run.json", weights="x"),
            ["--results", "eval/test"],
            "other weights",
        ),
        (lambda root: update_json(root / "models/review_calibration.json", weights="x"), [], "calibrate again"),
        (lambda root: (root / "LICENSE").unlink(), [], "has no LICENSE"),
        (lambda root: (root / "models/model.pt").write_text("x"), [], "model.pt: damaged"),
        (lambda root: (root / "configs/metadata.json").write_text("{}"), [], "not a bundle that was trained"),
        (lambda root: None, ["--name", "../up"], "cannot name a bundle"),
        (lambda root: None, ["--version", "new"], "three numbers"),
        (lambda root: None, ["--data-source", "from /data/scans"], "metadata.json: holds the local path /data/scans"),
    ],
)
def test_refused_package_writes_nothing(modify_bundle, options, message, bundle_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(bundle_copy)
    modify_bundle(bundle_copy)
    with pytest.raises(SystemExit, match=message):
        run_package(bundle_copy, tmp_path / "out", *options)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("text", ['"/home/a/b"', "x = '~/scans'", r'"C:\\Users\\a"', r'"\\\\host\\share"', "ab" * 16])
def test_identifier_check_finds_paths_and_digests(text, tmp_path):
    (tmp_path / "clean").write_text("""#!/usr/bin/env python\n"https://a.org/b/c" "$@root + '/eval'" and/or a / b""")
    check_for_identifiers(tmp_path, {"ab" * 16})
    (tmp_path / "identifying").write_text(text)
    with pytest.raises(ValueError, match="identifying: holds"):
        check_for_identifiers(tmp_path, {"ab" * 16})


@pytest.mark.slow
def test_structure_patterns_are_in_no_archive_member(bundle_copy, tmp_path):
    metadata_path = bundle_copy / "configs/metadata.json"
    training_record = json.loads(metadata_path.read_text())["sigmadice"]
    update_json(metadata_path, sigmadice=training_record | {"structures": ["GTV=GTV_Smith|GTV_Jones"]})
    with zipfile.ZipFile(run_package(bundle_copy, tmp_path / "out")) as zip_file:
        assert [name for name in zip_file.namelist() if b"GTV_Smith" in zip_file.read(name)] == []
        assert json.loads(zip_file.read("boxes/configs/metadata.json"))["sigmadice"]["structures"] == ["GTV"]

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
IGNORE_UNTRACKED = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "sigmadice-demo")


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_wheel_holds_every_file_and_runs_the_demo_outside_the_checkout(tmp_path):
    source_directory = shutil.copytree(ROOT, tmp_path / "source", ignore=IGNORE_UNTRACKED)
    site_directory = tmp_path / "site"
    expected = list_files(source_directory / "plugins/sigmadice") | {
        "bundles" / path for path in list_files(source_directory / "bundles")
    }
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source_directory], check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-compile", "--target", site_directory, *tmp_path.glob("*.whl")], check=True
    )
    assert list_files(site_directory / "sigmadice") == expected
    subprocess_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site_directory)}, "text": True}
    module_path = subprocess.check_output(
        [sys.executable, "-c", "import sigmadice.bundles as b; print(b.__file__)"], **subprocess_options
    )
    assert Path(module_path.strip()).is_relative_to(site_directory)
    output = subprocess.check_output([sys.executable, "-m", "sigmadice", "demo"], **subprocess_options)
    assert output.strip().endswith("report.html")
    assert "addition: better" in output
    assert pd.read_csv(tmp_path / "sigmadice-demo/models.csv")["dice_mean"].max() > 0.5

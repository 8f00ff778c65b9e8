"""`sigmadice inspect`: lesion measures, input errors and the comparison of two data sets."""

import numpy as np
import PIL.Image
import pytest
from scipy.stats import mannwhitneyu

from sigmadice.cli import main
from sigmadice.data.differences import compute_dataset_differences
from sigmadice.data.inspection import inspect_dataset
from sigmadice.data.layouts import read_dataset


def write_disc_data_set(directory, radii, seed=0):
    """Write one image per radius: noise, with a labelled disc that is brighter by 100."""
    rng = np.random.default_rng(seed)
    for index, radius in enumerate(radii):
        mask = np.hypot(*np.ogrid[-24:24, -24:24]) < radius
        for subdirectory, array in (("images", rng.integers(0, 50, mask.shape) + 100 * mask), ("labels", 255 * mask)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(array.astype(np.uint8)).save(directory / subdirectory / f"<b>{index}.png")
    return directory


def test_lesion_counts_diameters_and_contrasts_are_measured(tmp_path):
    inspection = inspect_dataset(read_dataset(write_disc_data_set(tmp_path, [6, 10, 0])))
    assert inspection.problems == []
    assert inspection.cases["lesions"].tolist() == [1, 1, 0]
    np.testing.assert_allclose(inspection.lesions["diameter"], [12, 20], rtol=0.03)
    np.testing.assert_allclose(inspection.lesions["contrast"] * inspection.cases["intensity_sd"][:2], 100, atol=5)
    assert "each image was taken as one patient" in inspection.notes[0]


def test_all_problems_are_reported_in_one_run(tmp_path, capsys):
    directory = write_disc_data_set(tmp_path / "data", [5] * 6)
    (directory / "images/<b>0.png").write_bytes(b"not an image")
    (directory / "labels/<b>1.png").unlink()
    PIL.Image.new("L", (9, 9)).save(directory / "labels/<b>2.png")
    (directory / "images/<b>4.png").write_bytes((directory / "images/<b>3.png").read_bytes())
    PIL.Image.new("L", (48, 48)).save(directory / "images/<b>5.png")
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(directory), "--out", str(tmp_path)])
    stdout = capsys.readouterr().out
    page = (tmp_path / "inspection.html").read_text()
    for problem in (
        "0.png: cannot be read",
        "1.png: no label",
        "2.png: its size",
        "4.png: a duplicate",
        "5.png: every",
    ):
        assert problem in stdout
        assert problem in page
    assert "<b>" not in page
    assert page.count("data:image/jpeg") == 5


def test_cliffs_delta_matches_mann_whitney(tmp_path, capsys):
    first_radii = [4, 6, 8, 9]
    second_radii = [6, 10, 12]
    directories = [
        write_disc_data_set(tmp_path / "first", first_radii, seed=0),
        write_disc_data_set(tmp_path / "second", second_radii, seed=1),
    ]
    rows = compute_dataset_differences(*(inspect_dataset(read_dataset(directory)) for directory in directories))
    (row,) = (row for row in rows if row["measure"] == "Lesion diameter (px)")
    pair_count = len(first_radii) * len(second_radii)
    assert row["delta"] == pytest.approx(2 * mannwhitneyu(second_radii, first_radii).statistic / pair_count - 1)
    main(["inspect", *map(str, directories), "--out", str(tmp_path)])
    assert "Lesion diameter (px)" in capsys.readouterr().out


def test_data_set_without_readable_images_is_reported(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(b"")
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", str(tmp_path), "--out", str(tmp_path)])
    assert "none could be read" in capsys.readouterr().out

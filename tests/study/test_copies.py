import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.data import near_duplicates
from sigmadice.errors import InputError
from sigmadice.study import training


@pytest.mark.slow
def test_copy_stops_the_study_until_it_is_removed(mock_project, pool):
    copy_path = mock_project.directory / "synthetic/images/sim2_000003.png"
    original_content = copy_path.read_bytes()
    pixels = np.array(Image.open(mock_project.directory / "patient/images/sim1_000005.png"))
    Image.fromarray(np.fliplr(pixels) // 2).save(copy_path)
    with pytest.raises(InputError, match=r"near copy(?s:.*)near_duplicates\.csv"):
        mock_project.run_study()
    table = pd.read_csv(mock_project.output_directory / "near_duplicates.csv")
    assert table[["synthetic_case", "patient_case"]].to_numpy().tolist() == [["sim2_000003", "sim1_000005"]]
    assert pool.submitted_names == []
    page_path = mock_project.output_directory / "audit.html"
    assert page_path.read_text().count("data:image/jpeg") == 2

    copy_path.write_bytes(original_content)
    mock_project.run_study()
    assert pd.read_csv(mock_project.output_directory / "near_duplicates.csv").empty
    assert "No near copy" in page_path.read_text()


def test_models_do_not_repeat_the_search(mock_project, monkeypatch):
    searches = []
    run_config = training._run_isolated_config

    def run_config_with_check(bundle, name, **overrides):
        if name == "train":
            near_duplicates.check_near_duplicates(["patient"], ["synthetic"])
        run_config(bundle, name, **overrides)

    monkeypatch.setattr(near_duplicates, "find_near_duplicates", lambda *sample_lists: searches.append(sample_lists))
    monkeypatch.setattr(training, "_run_isolated_config", run_config_with_check)
    mock_project.run_study()
    assert len(searches) == 1

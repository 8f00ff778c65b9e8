"""An overlay scores each class of its host against the label class of that name."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest


def test_swapped_label_values_give_the_same_results(host):
    host.write_files().attach_overlay()
    expected_directory = host.run("expected", cases=str(host.data_directory))
    for path in (host.data_directory / "labels").iterdir():
        label = nibabel.load(path)
        swapped = np.array([0, 5, 1], np.uint8)[np.asarray(label.dataobj).astype(int)]
        nibabel.save(nibabel.Nifti1Image(swapped, label.affine), path)
    description_path = host.data_directory / "dataset.json"
    description_path.write_text(json.dumps({"labels": {"1": "Bright", "5": "dim"}}))
    output_directory = host.run("swapped", cases=str(host.data_directory))
    expected, actual = (
        pd.read_csv(directory / "results.csv")[["case", "class", "label_volume", "dice"]]
        for directory in (expected_directory, output_directory)
    )
    assert expected["dice"].min() > 0
    pd.testing.assert_frame_equal(actual, expected)

    description_path.write_text(json.dumps({"labels": {"1": "cord", "5": "dim"}}))
    with pytest.raises(SystemExit, match="no class 'bright'"):
        host.run("refused", cases=str(host.data_directory))

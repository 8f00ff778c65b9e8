import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sigmadice.errors import InputError


def get_first_png(project, subdirectory):
    return sorted((project.directory / subdirectory).glob("*.png"))[0]


def add_second_class(project, dataset_name):
    for path in (project.directory / dataset_name / "labels").iterdir():
        label = np.array(Image.open(path)) // 255
        label[np.nonzero(label)[0].min()] *= 2
        Image.fromarray(label).save(path)


def reuse_patient_seed(project):
    path = project.directory / "synthetic" / "simulation.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seed": 1}))


def convert_to_rgb(project):
    for path in (project.directory / "synthetic" / "images").iterdir():
        grey = np.array(Image.open(path))
        Image.fromarray(np.dstack([grey, grey // 2, grey // 3])).save(path)


CORRUPTION_BY_MESSAGE = {
    "sim1_000000.png": lambda project: get_first_png(project, "patient/images").unlink(),
    "sim2_000000.png": lambda project: get_first_png(project, "synthetic/images").write_bytes(b"not an image"),
    "40 x 30": lambda project: Image.new("L", (40, 30), 255).save(get_first_png(project, "patient/labels")),
    "the data set is empty": lambda project: (project.directory / "patient" / "cases.csv").write_text("image,label\n"),
    "synthetic: .* does not exist": lambda project: shutil.rmtree(project.directory / "synthetic"),
    "class 2, which no patient label has": lambda project: add_second_class(project, "synthetic"),
    "does not say which of the patient classes": lambda project: add_second_class(project, "patient"),
    "3 channel": convert_to_rgb,
    "same breasts": reuse_patient_seed,
}


def assert_refused_before_training(project, pool, message, **settings):
    with pytest.raises(InputError, match=message) as raised:
        project.run_study(**settings)
    assert pool.submitted_names == []
    assert not project.output_directory.exists()
    assert len(str(raised.value).splitlines()) < 10


@pytest.mark.parametrize("message", CORRUPTION_BY_MESSAGE)
def test_bad_data_stops_the_study_before_any_training(project, pool, message):
    CORRUPTION_BY_MESSAGE[message](project)
    assert_refused_before_training(project, pool, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"stpes": 3}}, "did you mean 'steps'"),
        ({"train": {"steps": 0}}, "'steps' is 0"),
        ({"bundle": "unte"}, "not a bundle"),
        ({"scenarios": ["addition"], "levels": [150, 200]}, "q = 200 needs 20 synthetic images.*there are 12"),
    ],
)
def test_bad_settings_stop_the_study_before_any_training(project, pool, settings, message):
    assert_refused_before_training(project, pool, message, **settings)


def test_directory_with_foreign_results_is_refused_and_unchanged(project):
    project.output_directory.mkdir()
    (project.output_directory / "results.csv").write_text("user content")
    with pytest.raises(InputError, match="no study wrote"):
        project.run_study()
    assert [path.read_text() for path in project.output_directory.iterdir()] == ["user content"]


def test_newer_study_format_is_refused(project):
    project.output_directory.mkdir()
    (project.output_directory / ".sigmadice-study").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        project.run_study()

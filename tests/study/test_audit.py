"""A study audits its synthetic data before training, with the values that `sigmadice inspect` gives."""

import json

import pytest

from sigmadice.data.audit import audit_synthetic_data
from sigmadice.data.inspection import inspect_dataset
from sigmadice.data.layouts import read_dataset
from sigmadice.errors import InputError
from sigmadice.review.ood.features import compute_image_features


@pytest.mark.slow
def test_study_without_crop_stores_the_audit_of_inspect(mock_project, pool, monkeypatch):
    page_path = mock_project.output_directory / "audit.html"
    submit_job = pool.submit_job

    def submit_job_after_audit(job):
        assert "without a synthetic counterpart" in page_path.read_text()
        submit_job(job)

    monkeypatch.setattr(pool, "submit_job", submit_job_after_audit)
    mock_project.simulate_dataset("larger", seed=3, cases=20)
    mock_project.run_study(patient="larger", crop=None)
    stored = json.loads((mock_project.output_directory / "study.json").read_text())["audit"]["synthetic"]
    inspections = [
        inspect_dataset(read_dataset(mock_project.directory / name), compute_features=compute_image_features)
        for name in ("larger", "synthetic")
    ]
    assert stored["images"] is not None
    assert stored == audit_synthetic_data(*(inspection.audit_input for inspection in inspections))


def test_foreign_audit_page_is_not_replaced(mock_project):
    mock_project.output_directory.mkdir()
    (mock_project.output_directory / "audit.html").write_text("notes")
    with pytest.raises(InputError, match=r"audit\.html"):
        mock_project.run_study()
    assert (mock_project.output_directory / "audit.html").read_text() == "notes"

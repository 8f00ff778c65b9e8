"""The methods paragraph of a study's report."""

from sigmadice.report.study.methods import format_methods_paragraph


def format_paragraph(crop, **patient_data):
    """Format the paragraph of a small study. `patient_data` adds to the description of the patient data set."""
    return format_methods_paragraph(
        {
            "size": {"models": 4, "splits": 2, "seeds": 1, "test_cases": 30, "test_patients": 12},
            "mixes": [{}, {}],
            "trends": [],
            "strategies": [],
            "test_set": "",
            "test_data": {},
            "training": {},
            "classes": {"1": []},
            "margin": 0.02,
            "recommended": None,
            "version": "1",
            "versions": {},
            "lesion_location_given": bool(crop),
            "settings": {"passes": 5, "crop": crop, "negatives": "exclude"},
            "data": {"patient": {"digest": "ab", "cases": 90, "patients": 40} | patient_data},
        }
    )


def test_q_is_relative_to_the_patient_pool():
    paragraph = format_paragraph(crop=None)
    assert "p % of the patient training pool plus as many synthetic images as q % of that pool" in paragraph


def test_lesion_windows_are_not_counted_as_images():
    assert "held 90 lesion windows from 70 images of 40 patients" in format_paragraph(crop=32, images=70)
    assert "held 90 lesion windows of 40 patients" in format_paragraph(crop=32)
    assert "tested on 30 lesion windows" in format_paragraph(crop=32)


def test_unknown_patients_are_not_counted():
    paragraph = format_paragraph(crop=None, patients_known=False)
    assert "split by image" in paragraph
    assert "40 patients" not in paragraph

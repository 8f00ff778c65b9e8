"""The patient, label and subgroup columns of a table."""

import json

import pandas as pd
import pytest

from sigmadice.data.layouts import read_dataset
from sigmadice.data.patient_ids import unify_patient_ids
from sigmadice.errors import InputError

PAIRED_IDS = [f"P{index // 2}" for index in range(24)]


def read_columns(directory, columns):
    row_count = len(next(iter(columns.values())))
    table = pd.DataFrame({"image": [f"c{index:02}.png" for index in range(row_count)]} | columns)
    table.to_csv(directory / "cases.csv", index=False)
    return read_dataset(directory, check=False)


def get_patient_ids(data_set):
    return [case.patient for case in data_set.cases]


@pytest.mark.parametrize("header", ["Patient No.", "patient_code", "PatientID", "Subject #", "participant-id", "PID"])
def test_patient_header_is_recognised_in_any_spelling(tmp_path, header):
    data_set = read_columns(tmp_path, {header: PAIRED_IDS})
    assert get_patient_ids(data_set) == PAIRED_IDS
    assert data_set.cases[0].subgroups == {}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("mrn", [str(7000 + index) for index in range(24)]),
        ("who", PAIRED_IDS),
        ("who", ["P1"] * 12 + ["P2"] * 12),
        ("group", PAIRED_IDS),
        ("fall", [str(index // 2) for index in range(24)]),
        ("study_id", [str(index // 6) for index in range(24)]),
        ("kunde", ["Ann Lee", "Bo Li"] * 12),
        ("surname", ["Lee", "Li"] * 12),
        *(
            (header, [f"PT{index // 4:04}" for index in range(24)])
            for header in ("site_patient_id", "source_id", "group", "folder", "file_number")
        ),
        ("group_id", [f"PT{index // 5:04}" for index in range(60)]),
        ("hospital_number", [f"H77123{index // 5:02}" for index in range(60)]),
        ("exam_id", [f"2020-01-1{index // 4}_P{index // 4}" for index in range(24)]),
        ("fall", [f"{1 + index // 2}.1" for index in range(24)]),
        ("fall", [f"{1 + index // 2}.{1 + index % 2}" for index in range(24)]),
        ("fall", [f"{1 + index // 12}.{1 + index // 6 % 2:02}" for index in range(24)]),
        ("fall", ["1.3", "1.7", "2.2", "3.14"] * 2),
        ("donor", ["1.3", "2.7"] * 12),
        ("tier", ["1", "2", "3", "4", "5", "6"] * 5),
        ("volunteer", ["X", "Y", "Z"] * 8),
        ("患者", ["张伟", "王伟", "李伟", "赵伟"] * 6),
    ],
)
def test_identifier_without_patient_column_is_refused(tmp_path, header, cells):
    with pytest.raises(InputError, match=f"'{header}' may identify patients") as exception_info:
        read_columns(tmp_path, {header: cells})
    assert cells[0] not in str(exception_info.value).removeprefix(str(tmp_path))


def test_ordinary_columns_without_patient_column_are_accepted(tmp_path):
    subgroups = {
        "view": ["CC", "MLO"] * 12,
        "site_id": ["S01", "S02", "S03"] * 8,
        "centre": ["001", "002", "003", "004"] * 6,
        "weighting": ["T1w", "T2w"] * 12,
        "age": [str(30 + index) for index in range(24)],
        "ki67": [f"{index}.5" for index in range(24)],
        "tesla": ["1.5", "3.0"] * 12,
        "version": ["1.1", "1.2", "2.1"] * 8,
        "thickness": [f"{1 + index // 2}.1" for index in range(24)],
        "tumour": ["glioma", "meningioma"] * 12,
    }
    row_identifiers = {"id": [str(index) for index in range(24)], "image_id": [f"c{index:02}" for index in range(24)]}
    data_set = read_columns(tmp_path, subgroups | row_identifiers)
    assert list(data_set.cases[0].subgroups) == list(subgroups)
    assert not data_set.patients_known


def test_patient_ids_in_file_names_replace_a_patient_column(tmp_path):
    images = ["sub-01_a.png", "sub-01_b.png", "sub-02_a.png"]
    data_set = read_columns(tmp_path, {"image": images, "accession": ["A100", "A101", "A102"]})
    assert get_patient_ids(data_set) == ["sub-01", "sub-01", "sub-02"]
    assert data_set.cases[0].subgroups == {}


def test_two_patient_columns_must_agree(tmp_path):
    data_set = read_columns(tmp_path, {"subject": ["a", "a", "b"], "patient": ["1", "1", "2"]})
    assert get_patient_ids(data_set) == ["1", "1", "2"]
    assert data_set.cases[0].subgroups == {}
    with pytest.raises(InputError, match="'subject' differ in 'patient'"):
        read_columns(tmp_path, {"subject": ["a", "a", "b"], "patient": ["1", "2", "3"]})


def test_rounded_and_missing_ids_are_refused(tmp_path):
    with pytest.raises(InputError, match="rounded the ids"):
        read_columns(tmp_path, {"patient": ["1.23457E+11", "1.23458E+11"]})
    assert "has no patient" in read_columns(tmp_path, {"patient": ["1", "#N/A"]}).cases[1].image.problem


@pytest.mark.parametrize(
    "spellings",
    [
        ["P1", "p1", "P 1", "P\N{NO-BREAK SPACE}1", "P1\N{ZERO WIDTH SPACE}", "\N{FULLWIDTH LATIN CAPITAL LETTER P}1"],
        ["7", "007", "7.0", "7,00", "'007", '="007"'],
        ["1234000", "1,234,000", "1 234 000"],
        ["\xe9-1", "e\N{COMBINING ACUTE ACCENT}\N{EN DASH}1"],
    ],
)
def test_spellings_of_one_id_are_one_patient(tmp_path, spellings):
    assert len(set(get_patient_ids(read_columns(tmp_path, {"patient": spellings})))) == 1


def test_distinct_ids_are_unchanged():
    patient_ids = ["007", "70", "1.1", "1.10", "11", "P01", "P1", "p2", "1-2", "12", "NA", ""]
    assert unify_patient_ids(patient_ids) == patient_ids


def test_datalist_entries_follow_the_same_rules(tmp_path):
    def read_entries(key, patient_ids):
        entries = [{"image": f"{index}.png", key: value} for index, value in enumerate(patient_ids)]
        (tmp_path / "datalist.json").write_text(json.dumps({"training": entries}))
        return read_dataset(tmp_path, check=False)

    assert get_patient_ids(read_entries("PatientID", [7, "007", 7.0, 8])) == ["007", "007", "007", "8"]
    with pytest.raises(InputError, match="'MRN' may identify"):
        read_entries("MRN", [1, 1, 2])
    with pytest.raises(InputError, match=r"1\.png has no patient"):
        read_entries("patient", [1, None])


@pytest.mark.parametrize("patient_count", [2, 30])
def test_values_decide_what_is_a_subgroup(tmp_path, patient_count):
    def format_cells(template):
        return [template.format(index + 1, chr(ord("a") + index % 26)) for index in range(patient_count)]

    subgroups = {
        "density": ["fatty", "dense"],
        "view": ["CC", "MLO"],
        "site": ["St Mary", "General"],
        "subtlety": ["3", "5"],
        "sex": ["F", "M"],
        "implant": ["yes", "no"],
    }
    identifiers = {
        "ref": format_cells("RN{}"),
        "hospital_number": format_cells("41{:02}"),
        "centre": format_cells("7411852{}"),
        "who": format_cells("Smith{1}"),
        "seen": ["2020-01-02"] * patient_count,
        "extra": ["call 555-0100"] + ["fine"] * (patient_count - 1),
    }
    columns = {header: values * (patient_count // 2) for header, values in subgroups.items()}
    data_set = read_columns(tmp_path, {"patient": format_cells("P{}")} | columns | identifiers)
    assert data_set.cases[1].subgroups == {header: values[1] for header, values in subgroups.items()}


@pytest.mark.parametrize("header", ["Mask", "label_path", "Ground Truth", "segmentation", "seg_file", "GT"])
def test_label_header_is_recognised_in_any_spelling(tmp_path, header):
    assert read_columns(tmp_path, {header: ["m.png"]}).cases[0].label.paths == (tmp_path / "m.png",)


def test_ambiguous_label_columns_are_refused(tmp_path):
    (tmp_path / "m.png").touch()
    with pytest.raises(InputError, match="'kontur' names image files"):
        read_columns(tmp_path, {"kontur": ["m.png"]})
    with pytest.raises(InputError, match="both 'label' and 'mask'"):
        read_columns(tmp_path, {"label": ["m.png"], "mask": ["n.png"]})


def test_spellings_of_one_subgroup_value_are_one_level(tmp_path):
    columns = {"patient": ["a", "b"], "view": ["cc", "CC"], "density": ["3.0", "3"], "dose": ["1.500", "1500"]}
    assert [case.subgroups for case in read_columns(tmp_path, columns).cases] == [
        {"view": "CC", "density": "3", "dose": dose} for dose in columns["dose"]
    ]

"""Ids and serial numbers are not mistaken for formatted numbers or measurements."""

import pytest

from sigmadice.data.patient_ids import unify_patient_ids
from sigmadice.data.subgroups import select_subgroups


def test_full_stop_is_not_a_thousands_separator():
    patient_ids = ["1.100", "1100", "2.001", "2001"]
    assert unify_patient_ids(patient_ids) == patient_ids


@pytest.mark.parametrize(
    ("header", "first_value", "step", "is_subgroup"),
    [
        ("score", 7712300, 1, False),
        ("dose_ref", 8812300, 1, False),
        ("score", 40, 1, True),
        ("dose", 10000, 5000, True),
        ("tumour_volume", 7712300, 1, True),
    ],
)
def test_serial_numbers_are_not_measurements(header, first_value, step, is_subgroup):
    cells = [str(first_value + step * index) for index in range(12)]
    patient_ids = [f"p{index}" for index in range(12)]
    assert (header in select_subgroups({header: cells}, patient_ids)) == is_subgroup

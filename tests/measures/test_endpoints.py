"""The endpoints of a results table, against a computation with the standard library."""

import statistics

import numpy as np
import pandas as pd
import pytest

from sigmadice.measures.endpoints import compute_endpoints


def create_rows(row_count=90):
    """Rows of two classes: unlabelled, negative with and without a false alarm, missed, and detected."""
    generator = np.random.default_rng(0)
    rows = []
    for index in range(row_count):
        row = {"class": ("tumour", "organ")[index % 2], "volume": 5.0, "sigma_dice": generator.uniform(0, 0.2)}
        kind = generator.choice(["unlabelled", "true negative", "false alarm", "missed", "detected"])
        if kind == "true negative":
            row |= {"label_volume": 0.0, "volume": 0.0, "dice": 1.0, "missed": None}
        elif kind == "false alarm":
            row |= {"label_volume": 0.0, "dice": 0.0, "missed": None}
        elif kind == "missed":
            row |= {"label_volume": 9.0, "dice": 0.0, "missed": 1}
        elif kind == "detected":
            row |= {"label_volume": 9.0, "dice": generator.uniform(0.1, 1), "missed": 0}
        rows.append(row)
    return rows


def compute_reference_endpoints(rows):
    positives = [row for row in rows if row.get("label_volume", 0) > 0]
    negatives = [row for row in rows if row.get("label_volume") == 0]
    return {
        "n_positive": len(positives),
        "n_negative": len(negatives),
        "dice_mean": statistics.mean(row["dice"] for row in positives),
        "sigma_data": statistics.stdev(row["dice"] for row in positives),
        "sigma_case": statistics.mean(row["sigma_dice"] for row in positives),
        "miss_rate": statistics.mean(row["missed"] for row in positives),
        "false_alarm_rate": statistics.mean(int(row["volume"] > 0) for row in negatives),
    }


def test_endpoints_by_class_match_the_reference():
    rows = create_rows()
    endpoints = compute_endpoints(pd.DataFrame(rows))
    assert list(endpoints.index) == ["tumour", "organ"]
    for class_name, actual in endpoints.to_dict("index").items():
        expected = compute_reference_endpoints([row for row in rows if row["class"] == class_name])
        assert actual == pytest.approx(expected, rel=1e-12)


def test_no_group_columns_pool_all_rows():
    rows = create_rows()
    [actual] = compute_endpoints(pd.DataFrame(rows), group_by=()).to_dict("records")
    assert actual == pytest.approx(compute_reference_endpoints(rows), rel=1e-12)


def test_missed_defaults_to_a_dice_of_zero():
    results = pd.DataFrame(create_rows())
    pd.testing.assert_frame_equal(compute_endpoints(results.drop(columns="missed")), compute_endpoints(results))


def test_unlabelled_results_give_zero_counts_and_blank_endpoints():
    endpoints = compute_endpoints(pd.DataFrame({"class": ["organ", "organ"], "volume": [0.0, 5.0]}))
    assert endpoints.loc["organ", ["n_positive", "n_negative"]].tolist() == [0, 0]
    assert endpoints.drop(columns=["n_positive", "n_negative"]).isna().all(axis=None)

"""Fixtures that simulate a study's results.csv, and write its report."""

import json

import numpy as np
import pandas as pd
import pytest

from sigmadice.report.study import write_study_report, writer

# Each model is (split, seed).
PAPER_DESIGN = [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0)]
CASES_PER_PATIENT = 2


@pytest.fixture
def simulate_results():
    """A function that simulates a results table with only the required columns.

    Its `effects` maps each mix, (p, q) or (p, q, source), to its true change in Dice. The baseline is always included.
    Each split has `patient_count` test patients of its own.
    """

    def simulate_table(effects, patient_count=40, models=PAPER_DESIGN, noise_sd=0.03, random_seed=0):
        rng = np.random.default_rng(random_seed)
        case_count = CASES_PER_PATIENT * patient_count
        split_count = max(split for split, _ in models) + 1
        baseline_dice = rng.uniform(0.45, 0.75, (split_count, case_count))
        tables = []
        for (p, q, *source), effect in ({(100, 0): 0} | effects).items():
            for split, seed in models:
                case_numbers = np.arange(case_count) + case_count * split
                noise = noise_sd * (rng.normal(size=case_count) + 0.05 * rng.normal())
                columns = {"p": p, "q": q, "split": split, "seed": seed, "class": "mass"}
                if source:
                    columns["source"] = source[0]
                columns["case"] = [f"c{number}" for number in case_numbers]
                columns["patient"] = [f"p{number // CASES_PER_PATIENT}" for number in case_numbers]
                columns["dice"] = (baseline_dice[split] + effect + noise).clip(0, 1)
                tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    return simulate_table


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    """A function that writes a results table and its report into `tmp_path`, and returns the parsed summary.json.

    Figures take most of the time, so they are drawn only with `draw_figures`.
    """

    def write_table_report(table, draw_figures=False, **options):
        table.to_csv(tmp_path / "results.csv", index=False)
        with monkeypatch.context() as patch:
            if not draw_figures:
                patch.setattr(writer, "draw_study_figures", lambda summary: [])
            write_study_report(tmp_path, **options)
        return json.loads((tmp_path / "summary.json").read_text())

    return write_table_report

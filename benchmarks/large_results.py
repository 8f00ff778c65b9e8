"""Write a simulated results.csv of 1,000 models with 1,000 cases each, on which to time `sigmadice report`."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from sigmadice.stats.scenarios import SCENARIOS, list_scenario_mixes

CASE_COUNT = 1000
VALIDATION_CASE_COUNT = 200
SPLIT_COUNT = 5
SEED_COUNT = 5
MIXES = dict.fromkeys(mix for scenario in SCENARIOS for mix in list_scenario_mixes(scenario, range(7, 92, 7)))
MEASURES = ["agreement", "dice_deterministic", "found", "volume", "volume_sd", "epistemic", "aleatoric", "entropy"]


def simulate_model_rows(
    p: float, q: float, split: int, seed: int, difficulties: np.ndarray, generator: np.random.Generator
) -> pd.DataFrame:
    """Simulate one model's rows. `difficulties` has each case's offset on the logit of Dice, for all splits."""
    case_indices = split * CASE_COUNT + np.arange(CASE_COUNT)
    model_logit = 1 + 0.2 * np.log((p + 0.4 * q) / 100) + 0.03 * generator.normal()
    logits = model_logit - difficulties[case_indices] + 0.3 * generator.normal(size=CASE_COUNT)
    return pd.DataFrame(
        {
            "p": p,
            "q": q,
            "split": split,
            "seed": seed,
            "part": np.where(case_indices % CASE_COUNT < VALIDATION_CASE_COUNT, "validation", "test"),
            "case": [f"case{index}" for index in case_indices],
            "patient": [f"patient{index // 2}" for index in case_indices],
            "class": "mass",
            "dice": np.where(logits < -0.5, 0, expit(logits)),
            "sigma_dice": 0.3 * expit(-logits),
            "label_volume": 20 + case_indices % 97,
            "density": case_indices % 4,
            **{name: generator.random(CASE_COUNT) for name in MEASURES},
        }
    )


def main() -> None:
    """Write the table into a new directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    output_directory.mkdir(parents=True)
    generator = np.random.default_rng(0)
    difficulties = generator.normal(size=SPLIT_COUNT * CASE_COUNT)
    tables = [
        simulate_model_rows(p, q, split, seed, difficulties, generator)
        for p, q in MIXES
        for split in range(SPLIT_COUNT)
        for seed in range(SEED_COUNT)
    ]
    pd.concat(tables).round(8).to_csv(output_directory / "results.csv", index=False)


if __name__ == "__main__":
    main()

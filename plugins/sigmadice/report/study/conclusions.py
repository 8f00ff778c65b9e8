"""The text at the top of a study's report: each scenario's verdict with its evidence, and the overall advice."""

from dataclasses import asdict
from typing import Any

import numpy as np

from sigmadice.report.page import format_interval
from sigmadice.report.study.next_step import compute_excluded_changes, format_excluded_changes, recommend_next_step
from sigmadice.stats.endpoints import EndpointComparison
from sigmadice.stats.power import REFERENCE_GAIN, compute_required_sample_size
from sigmadice.stats.scenarios import DEFAULT_STRATEGY
from sigmadice.stats.scores import Mix
from sigmadice.stats.verdicts import MIN_MODEL_COUNT, compute_mix_verdicts, compute_scenario_verdict

_SCENARIO_TITLES = {
    "addition": "Adding synthetic images",
    "replacement": "Swapping patient for synthetic images",
    "limited": "Training on fewer patients",
    "other": "Other mixes",
}
_VERDICTS = ("better", "worse", "equivalent", "inconclusive")


def summarise_scenarios(
    mixes: list[Mix], dice: EndpointComparison, margin: float, settings: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Give each scenario of the study its verdict.

    Args:
        mixes: the study's mixes, with the baseline first.
        dice: their comparison of mean Dice.
        margin: the smallest difference in Dice that matters.
        settings: the study's settings; empty for a table from other software.

    Returns:
        A record by scenario name, with its title (`question`), its `verdict`, the index of the `mix` that supports the
        verdict most strongly, the `evidence` as text, and the `bounds` on any gain and loss. An inconclusive scenario
        also has what is ruled out (`advice`), its `limit`, the `next_step`, and the sample size `needed` for each gain.
    """
    mix_verdicts = compute_mix_verdicts(dice, margin)
    records = {}
    for scenario, title in _SCENARIO_TITLES.items():
        mix_indices = [index for index, mix in enumerate(mixes) if mix.scenario == scenario]
        if not mix_indices:
            continue
        indices_by_verdict = {}
        for verdict in _VERDICTS:
            if matches := [index for index in mix_indices if mix_verdicts[index] == verdict]:
                indices_by_verdict[verdict] = matches
        verdict = compute_scenario_verdict(indices_by_verdict)
        example_index = _select_example_mix(dice, verdict, indices_by_verdict[verdict])
        bounds = compute_excluded_changes(dice, mix_indices)
        record = {
            "question": title,
            "verdict": verdict,
            "evidence": _format_evidence(mixes, dice, indices_by_verdict, example_index),
            "mix": example_index,
            "bounds": bounds,
            "advice": "",
            "limit": None,
            "next_step": "",
            "needed": {},
        }
        if verdict == "inconclusive":
            record |= _explain_inconclusive_verdict(dice, indices_by_verdict[verdict], margin, settings, bounds)
        records[scenario] = record
    return records


def _select_example_mix(dice: EndpointComparison, verdict: str, mix_indices: list[int]) -> int:
    """Select the mix whose interval is farthest from 0, or with no significant change, the largest estimate."""
    estimate, low, high = dice.adjusted.T
    effect_sizes = {"better": low, "worse": -high}.get(verdict, abs(estimate))
    return max(mix_indices, key=lambda index: np.nan_to_num(effect_sizes[index], nan=-1))


def _format_evidence(
    mixes: list[Mix], dice: EndpointComparison, indices_by_verdict: dict[str, list[int]], example_index: int
) -> str:
    sentences = []
    difference = dice.adjusted[example_index]
    if not np.isnan(difference[0]):
        sentences.append(f"{mixes[example_index].name} changes Dice by {format_interval(difference, signed=True)}.")
    mix_count = sum(len(indices) for indices in indices_by_verdict.values())
    if len(indices_by_verdict) > 1:
        counts = [f"{len(indices)} {verdict}" for verdict, indices in indices_by_verdict.items()]
        sentences.append(f"Of {mix_count} mixes: {', '.join(counts)}.")
    elif mix_count > 2:
        sentences.append("The other mixes get the same verdict.")
    elif mix_count == 2:
        sentences.append("The other mix gets the same verdict.")
    if "worse" in indices_by_verdict and "equivalent" in indices_by_verdict:
        smallest_mix = min((mixes[index] for index in indices_by_verdict["equivalent"]), key=lambda mix: mix.p)
        sentences.append(f"{smallest_mix.name} loses nothing that matters.")
    return " ".join(sentences)


def _compute_needed_sizes(dice: EndpointComparison, mix_indices: list[int], margin: float) -> dict[str, Any]:
    """Return the sample size that would decide these mixes, by the change in Dice to detect."""
    sizes = {
        gain: compute_required_sample_size(gain, dice.difference_estimate, mix_indices)
        for gain in sorted({max(REFERENCE_GAIN, margin), margin})
    }
    return {f"{gain:g}": asdict(size) if size else None for gain, size in sizes.items()}


def _explain_inconclusive_verdict(
    dice: EndpointComparison, mix_indices: list[int], margin: float, settings: dict[str, Any], bounds: dict[str, float]
) -> dict[str, Any]:
    """Return what is ruled out (`advice`), the `limit` of these mixes, the `next_step`, and the sizes `needed`."""
    moments = dice.difference_estimate.moments
    paired_indices = [index for index in mix_indices if moments.patient_count[index] > 1]
    if not paired_indices:
        return {"advice": "Too few cases were scored with the same split and seed as the baseline."}
    advice = format_excluded_changes(bounds)
    if moments.model_count[paired_indices].min() < MIN_MODEL_COUNT:
        advice = "One model a mix cannot tell the mix from the luck of its training."
    limit, next_step = recommend_next_step(dice, paired_indices, margin, settings)
    needed = _compute_needed_sizes(dice, paired_indices, margin)
    return {"advice": advice, "limit": limit, "next_step": next_step, "needed": needed}


def create_headline(
    mixes: list[Mix],
    dice: EndpointComparison,
    margin: float,
    scenarios: dict[str, dict[str, Any]],
    selected_index: int | None,
) -> dict[str, Any]:
    """State the study's overall finding, and which mix to train with.

    The advised mix is the baseline unless a mix with synthetic data is better. It is then the selected mix if that one
    is better, and otherwise the example mix of the first scenario whose verdict is "better".

    Args:
        mixes: the study's mixes, with the baseline first.
        dice: their comparison of mean Dice.
        margin: the smallest difference in Dice that matters.
        scenarios: the result of `summarise_scenarios`.
        selected_index: the index of the mix that the validation patients selected, if any.

    Returns:
        The `finding` and the `action` as text, and the index of the advised `mix`.
    """
    synthetic_scenarios = [scenarios[name] for name in ("addition", "replacement", "other") if name in scenarios]
    if not synthetic_scenarios:
        return {"finding": "This study has no mix with synthetic images.", "action": "", "mix": 0}

    if better_indices := [scenario["mix"] for scenario in synthetic_scenarios if scenario["verdict"] == "better"]:
        mix_index = better_indices[0]
        if selected_index and compute_mix_verdicts(dice, margin)[selected_index] == "better":
            mix_index = selected_index
        qualifier = ", though only a little" if dice.adjusted[mix_index, 0] < margin else ""
        action = _format_training_advice(mixes[mix_index])
        return {"finding": f"The synthetic images help{qualifier}.", "action": action, "mix": mix_index}

    scenario = synthetic_scenarios[0]
    action = "Train on your patient images alone."
    if scenario["verdict"] == "worse":
        finding = f"{scenario['question']} can do harm, and no mix is shown to help."
    elif scenario["verdict"] == "equivalent":
        finding = f"{scenario['question']} makes no difference that matters."
    else:
        finding = f"This study cannot tell whether the synthetic images help. {scenario['advice']}".rstrip()
        action = "Train on your patient images alone for now."
    return {"finding": finding, "action": action, "mix": 0}


def _format_training_advice(mix: Mix) -> str:
    images = "synthetic images" if mix.source == "synthetic" else f"synthetic images from {mix.source}"
    strategy = "" if mix.strategy == DEFAULT_STRATEGY else f", with the strategy {mix.strategy}"
    if mix.p == 100:
        return f"Train on all your patient images, and add {mix.q:g} {images} for every 100 of them{strategy}."
    return f"In place of every 100 patient images, train on {mix.p:g} of them and {mix.q:g} {images}{strategy}."

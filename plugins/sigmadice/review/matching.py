"""Whether two runs, or a calibration and a run, describe the same model and pipeline."""

from collections.abc import Mapping
from typing import Any

_MAX_LISTED_DIFFERENCE_COUNT = 3


def find_differences(expected: Mapping[str, str] | None, actual: Mapping[str, str] | None) -> list[str]:
    """Compare two fingerprints.

    A key that only one side has is no difference: a library release may add an attribute, and format 1 files have no
    fingerprint. An added or removed step, layer or object changes the value of its parent's key.

    Args:
        expected: The stored fingerprint.
        actual: The current fingerprint.

    Returns:
        A phrase for each changed setting, such as "inferer.overlap was 0.25 and is 0.5".
    """
    actual = actual or {}
    differences = []
    for key, expected_value in (expected or {}).items():
        actual_value = actual.get(key, expected_value)
        if actual_value == expected_value:
            continue
        if "#" in expected_value or "#" in actual_value:  # A digest, which would mean nothing to the reader.
            differences.append(f"{key} has changed")
        else:
            differences.append(f"{key} was {expected_value} and is {actual_value}")
    return differences


def find_mismatch(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str | None:
    """Find why a calibration does not apply to a run.

    Args:
        expected: The calibration's `weights`, `sampler`, `passes`, `classes`, `tolerance` and `fingerprint`.
        actual: The same keys of the run's run.json.

    Returns:
        The end of the sentence "the calibration was made ...", or None if it applies.
    """
    if expected["weights"] != actual.get("weights"):
        return "for other weights"
    if expected["sampler"] != actual["sampler"]:
        return f"for the sampler '{expected['sampler']}', not '{actual['sampler']}'"
    if (actual.get("passes") or 0) < (expected["passes"] or 0):
        return f"with {expected['passes']} passes, and does not hold for {actual.get('passes')}"
    if new_classes := [name for name in actual.get("classes", ()) if name not in expected["classes"]]:
        return f"without the class '{new_classes[0]}'"
    expected_tolerance = expected["tolerance"]
    actual_tolerance = actual.get("tolerance")
    if None not in (expected_tolerance, actual_tolerance) and expected_tolerance != actual_tolerance:
        return f"with tolerance {expected_tolerance:g}, not {actual_tolerance:g}"
    if differences := find_differences(expected["fingerprint"], actual.get("fingerprint")):
        omitted_count = len(differences) - _MAX_LISTED_DIFFERENCE_COUNT
        if omitted_count > 0:
            differences = [*differences[:_MAX_LISTED_DIFFERENCE_COUNT], f"{omitted_count} more"]
        return f"for another pipeline ({'; '.join(differences)})"
    return None

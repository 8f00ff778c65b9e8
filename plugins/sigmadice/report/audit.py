"""The printed summary of an audit. `templates/audit_parts.html` shows the same values in a page."""

from collections.abc import Mapping
from typing import Any

_TITLE_BY_FEATURE_SET = {"images": "Image texture", "lesions": "Lesion size and contrast"}


def format_audit_summary(audit: Mapping[str, Any]) -> list[str]:
    """Format the density, the coverage and the fraction of lesions without a counterpart.

    Args:
        audit: The result of `audit_synthetic_data`.

    Returns:
        Lines of plain text.
    """
    lines = [f"{'Audit':44}{'synthetic':>10}{'other patients':>16}"]
    for key, title in _TITLE_BY_FEATURE_SET.items():
        if audit[key] is None:
            lines.append(f"  {title}: too few to compare")
            continue
        for measure, values in audit[key].items():
            lines.append(f"  {f'{title}, {measure}':42}{values['synthetic'][0]:10.2f}{values['reference'][0]:16.2f}")
    if audit["unmatched"]:
        total = audit["unmatched"][0]
        fraction = total["unmatched_count"] / total["lesion_count"]
        reference_fraction = total["reference_unmatched_count"] / total["lesion_count"]
        lines.append(f"  {'Patient lesions without a counterpart':42}{fraction:10.0%}{reference_fraction:16.0%}")
    return lines

"""Rendering of a package's model card."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from sigmadice.data.plan import Plan
from sigmadice.report.page import format_number, format_percent
from sigmadice.report.worklist.summary import describe_calibration
from sigmadice.review.calibration import Calibration
from sigmadice.review.metrics import METRICS

MODEL_CARD_PATH = Path("docs/README.md")


def write_model_card(
    package_directory: Path,
    metadata: Mapping[str, Any],
    plan: Plan,
    measurements_by_cohort: Mapping[str, Mapping],
    calibration: Calibration | None,
    is_traced: bool = False,
) -> None:
    """Write the model card, as Markdown, to `MODEL_CARD_PATH`.

    Args:
        package_directory: The package's root. Its other files under docs/ must already be there.
        metadata: The result of `complete_metadata`.
        plan: The bundle's plan.
        measurements_by_cohort: Results of `compute_measurements`, by a description of their patients.
        calibration: The bundle's calibration, if it has one.
        is_traced: The result of `export_torchscript`.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sigmadice.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=format_number, percent=format_percent, markdown=_escape_markdown)
    card = environment.get_template("model_card.md.jinja").render(
        metadata=metadata,
        training=metadata["sigmadice"],
        plan=plan,
        is_traced=is_traced,
        measurements_by_cohort=measurements_by_cohort,
        calibration=calibration,
        metric=METRICS[calibration.metric] if calibration else None,
        calibration_lines=describe_calibration(calibration) if calibration else [],
        doc_filenames={path.name for path in package_directory.glob("docs/*")},
    )
    card_path = package_directory / MODEL_CARD_PATH
    card_path.parent.mkdir(exist_ok=True)
    card_path.write_text(card, encoding="utf-8")


def _escape_markdown(value: object) -> str:
    """Return `value` as one line, with a backslash before each character that Markdown interprets."""
    single_line = " ".join(str(value).split())
    return re.sub(r"([\\`*_\[\]<>|&#])", r"\\\1", single_line)

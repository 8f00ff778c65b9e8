"""Self-contained HTML pages from the Jinja templates in `templates/`, and the formatting of their numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from sigmadice import __version__
from sigmadice.io.files import write_atomically

_MISSING_VALUE_TEXT = "\N{EN DASH}"


def format_number(value: float | None, digits: int = 3, signed: bool = False) -> str:
    """Format a number with thousands separators and a typographic minus sign.

    Args:
        value: The number. None and NaN give a dash.
        digits: The number of decimal places.
        signed: Whether a positive number gets a plus sign.

    Returns:
        Text such as "1,234.500".
    """
    if value is None or pd.isna(value):
        return _MISSING_VALUE_TEXT
    sign_option = "+" if signed else ""
    return f"{value:{sign_option}z,.{digits}f}".replace("-", "\N{MINUS SIGN}")


def format_percent(fraction: float | None, digits: int = 0) -> str:
    """Format a fraction as a percentage.

    Args:
        fraction: The value, with 1 for 100 %. None and NaN give a dash.
        digits: The number of decimal places.

    Returns:
        Text such as "12 %", with a no-break space.
    """
    if fraction is None or pd.isna(fraction):
        return _MISSING_VALUE_TEXT
    return f"{format_number(100 * fraction, digits)}\N{NO-BREAK SPACE}%"


def format_interval(values: Sequence[float], digits: int = 3, signed: bool = False) -> str:
    """Format an estimate with its confidence interval.

    Args:
        values: The estimate, the lower limit and the upper limit.
        digits: The number of decimal places.
        signed: Whether positive numbers get a plus sign.

    Returns:
        Text such as "0.712 (0.690 to 0.731)", or the estimate alone if a limit is missing.
    """
    estimate, low, high = (format_number(value, digits, signed) for value in values)
    return estimate if _MISSING_VALUE_TEXT in (low, high) else f"{estimate} ({low} to {high})"


def write_page(path: Path, template_name: str, **context: Any) -> Path:
    """Render a template with HTML escaping, and write the page atomically.

    Args:
        path: The HTML file to write.
        template_name: A template that extends `base.html`. It can use the filters `number`, `percent` and `interval`.
        **context: The template's variables.

    Returns:
        `path`.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=format_number, percent=format_percent, interval=format_interval)
    environment.globals.update(version=__version__)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(environment.get_template(template_name).render(context), encoding="utf-8")
    return path

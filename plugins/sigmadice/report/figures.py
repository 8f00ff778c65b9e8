"""The common style of the Matplotlib figures, and their rendering for pages and files."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from sigmadice.io.files import write_atomically

# Okabe and Ito's palette, which is distinguishable under colour blindness. The markers are so in greyscale print.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MARKERS = ("o", "s", "^", "D", "v", "P")
TEXT_COLOUR = "#1c2430"
GREY = "#8a93a0"

_RC_PARAMS: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 9.5,
    "grid.color": "#e9ecf0",
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.dpi": 300,
    "svg.fonttype": "none",
    "svg.hashsalt": "sigmadice",
    "text.parse_math": False,  # A user's class may be named "$x$".
}
# Without a timestamp, the same figure gives the same bytes.
_METADATA_BY_FORMAT: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def use_figure_style[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that draws or renders a figure, so that it runs with the common style.

    Args:
        function: The function.

    Returns:
        A wrapper that restores the caller's Matplotlib settings afterwards.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with matplotlib.rc_context(_RC_PARAMS):
            return function(*args, **kwargs)

    return wrapper


def create_figure(width: float = 6.0, height: float = 3.4) -> Figure:
    """Create an empty figure outside pyplot, so that it needs no display and no closing.

    Args:
        width: The width in inches.
        height: The height in inches.

    Returns:
        The figure, with constrained layout.
    """
    return Figure(figsize=(width, height), layout="constrained")


def encode_data_uri(content: bytes, media_type: str = "image/jpeg") -> str:
    """Encode a file for embedding in a page.

    Args:
        content: The file's content.
        media_type: Its MIME type.

    Returns:
        A base64 `data:` URI.
    """
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_inline_svg(figure: Figure, description: str = "") -> Markup:
    """Render a figure for a template.

    Args:
        figure: The figure.
        description: Its alternative text.

    Returns:
        An `<img>` element that embeds the figure as SVG.
    """
    data_uri = encode_data_uri(_render_figure(figure, "svg"), "image/svg+xml")
    return Markup('<img class="plot" alt="{}" src="{}">').format(description, data_uri)


def save_figure(figure: Figure, path_stem: Path) -> None:
    """Write a figure for publication, as PDF and PNG.

    Args:
        figure: The figure.
        path_stem: The path of both files without its suffix.
    """
    for file_format in ("pdf", "png"):
        with write_atomically(path_stem.with_name(f"{path_stem.name}.{file_format}")) as temporary_path:
            temporary_path.write_bytes(_render_figure(figure, file_format))


@use_figure_style
def _render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, metadata=_METADATA_BY_FORMAT[file_format])
    figure.set_layout_engine("none")  # The layout takes longer than the drawing, and later formats can reuse it.
    return buffer.getvalue()

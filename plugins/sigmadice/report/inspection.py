"""The printed summary and the HTML page of `sigmadice inspect`, for one data set or a pair."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.data.cases import Case
from sigmadice.data.differences import compute_dataset_differences, describe_dataset_mismatches, get_dataset_measures
from sigmadice.data.inspection import Inspection
from sigmadice.data.label_layers import get_layers
from sigmadice.data.loading import load_image, load_label
from sigmadice.data.near_duplicates import NearDuplicate
from sigmadice.data.structures import format_name_list
from sigmadice.errors import InputError
from sigmadice.report.audit import format_audit_summary
from sigmadice.report.figures import COLOURS, create_figure, encode_data_uri, render_inline_svg, use_figure_style
from sigmadice.report.page import write_page
from sigmadice.report.tiles import choose_viewport, overlay_contours, render_grey_tile, render_tile_grid

_MAX_THUMBNAIL_COUNT = 36
_MAX_PAIR_COUNT = 24
_MAX_PRINTED_PROBLEM_COUNT = 100
_MAX_LISTED_SUBGROUP_VALUE_COUNT = 8
_MAX_LISTED_OVERLAP_COUNT = 6
_HISTOGRAMS_PER_ROW = 4
_HISTOGRAM_BIN_COUNT = 24
# A measure with a smaller range, relative to its magnitude, is constant and gets no histogram.
_MIN_RELATIVE_RANGE = 1e-4


def format_inspection_summary(
    inspections: Sequence[Inspection],
    near_duplicates: Sequence[NearDuplicate] = (),
    audit: Mapping[str, Any] | None = None,
) -> str:
    """Format the summary that the command prints.

    Args:
        inspections: One inspected data set, or two to compare.
        near_duplicates: The images of the second data set that copy one of the first.
        audit: The result of `audit_synthetic_data`, with the first data set as the patient one.

    Returns:
        Several lines of plain text.
    """
    lines = []
    for inspection in inspections:
        lines += [*_format_dataset_lines(inspection), ""]
    if len(inspections) == 2:
        lines.append(f"{'Differences (medians)':32}{'first':>10}{'second':>10}{'delta':>8}")
        for row in compute_dataset_differences(*inspections):
            lines.append(f"  {row['measure']:30}{row['first']:10.4g}{row['second']:10.4g}{row['delta']:+z8.2f}")
        lines += [f"  {mismatch}" for mismatch in _describe_mismatches(inspections, len(near_duplicates))]
        lines.append("")
    if audit:
        lines += [*format_audit_summary(audit), ""]
    return "\n".join(lines)


def write_inspection(
    path: Path,
    inspections: Sequence[Inspection],
    near_duplicates: Sequence[NearDuplicate] = (),
    audit: Mapping[str, Any] | None = None,
) -> Path:
    """Write the page, with the summary, histograms and a contact sheet of each data set.

    Args:
        path: The HTML file to write.
        inspections: One inspected data set, or two to compare.
        near_duplicates: The images of the second data set that copy one of the first.
        audit: The result of `audit_synthetic_data`, with the first data set as the patient one.

    Returns:
        `path`.
    """
    is_pair = len(inspections) == 2
    sections = [
        {
            "layout": inspection.data_set.layout,
            "case_count": len(inspection.data_set.cases),
            "problems": inspection.problems,
            "notes": inspection.notes,
            "properties": _describe_dataset(inspection),
            "thumbnails": _render_thumbnails(inspection),
        }
        for inspection in inspections
    ]
    return write_page(
        path,
        "inspection.html",
        sections=sections,
        is_pair=is_pair,
        differences=compute_dataset_differences(*inspections) if is_pair else [],
        mismatches=_describe_mismatches(inspections, len(near_duplicates)) if is_pair else [],
        audit=audit,
        copy_count=len(near_duplicates),
        pairs=render_copy_pairs(near_duplicates, [case for item in inspections for case in item.data_set.cases]),
        histograms=_render_histograms([get_dataset_measures(inspection) for inspection in inspections]),
    )


def render_copy_pairs(near_duplicates: Sequence[NearDuplicate], cases: Sequence[Case]) -> list[dict[str, Any]]:
    """Render both images of the first 24 near duplicates.

    Args:
        near_duplicates: The pairs.
        cases: The cases of both sides.

    Returns:
        Each pair's fields, with the pictures' data URIs as `synthetic_uri` and `patient_uri`.
    """
    case_by_key = {(case.name, case.image.paths[0]): case for case in cases}
    return [
        {
            **vars(pair),
            "synthetic_uri": encode_data_uri(_render_thumbnail(case_by_key[pair.synthetic_case, pair.synthetic_file])),
            "patient_uri": encode_data_uri(_render_thumbnail(case_by_key[pair.patient_case, pair.patient_file])),
        }
        for pair in near_duplicates[:_MAX_PAIR_COUNT]
    ]


def _format_dataset_lines(inspection: Inspection) -> list[str]:
    properties = _describe_dataset(inspection)
    problems = inspection.problems
    title_width = max(len(title) for title, _ in properties)
    lines = [str(inspection.data_set.path)]
    lines += [f"  {title:{title_width}}  {text}" for title, text in properties]
    lines += [f"  Note: {note}" for note in inspection.notes]
    lines.append(f"  {_format_count(len(problems), 'problem')}:" if problems else "  No problems found.")
    lines += [f"    {problem}" for problem in problems[:_MAX_PRINTED_PROBLEM_COUNT]]
    if len(problems) > _MAX_PRINTED_PROBLEM_COUNT:
        lines.append("    ... the page lists the rest")
    return lines


def _describe_dataset(inspection: Inspection) -> list[tuple[str, str]]:
    """Return the title and text of each row of a data set's table of properties."""
    data_set = inspection.data_set
    cases = inspection.cases
    patient_count = len({case.patient for case in data_set.cases})
    image_kinds = Counter(
        ", ".join(filter(None, parts)) for parts in zip(cases["modality"], cases["kind"], strict=True)
    )
    properties = [
        ("Layout", data_set.layout),
        ("Cases", f"{len(data_set.cases):,}, from {_format_count(patient_count, 'patient')}"),
        (
            "Images",
            "; ".join(f"{kind} ({count:,})" for kind, count in image_kinds.most_common()) or "none could be read",
        ),
        ("Size", _format_axis_ranges(cases, "size") or "unknown"),
        ("Spacing (mm)", _format_axis_ranges(cases, "spacing") or "not given; sizes are in pixels"),
        ("Labels", f"{cases['lesions'].notna().sum():,}, of which {(cases['lesions'] == 0).sum():,} are empty"),
        *_describe_classes(inspection),
    ]
    if inspection.overlap_counts:
        pairs = (
            f"{first} and {second} ({count:,})" for (first, second), count in inspection.overlap_counts.most_common()
        )
        properties.append(("Overlaps (cases)", format_name_list(pairs, _MAX_LISTED_OVERLAP_COUNT)))
    if max_rater_count := max(len(case.raters) for case in data_set.cases):
        properties.append(("Raters", f"up to {max_rater_count} a case"))
    for column in data_set.cases[0].subgroups:
        value_counts = Counter(case.subgroups.get(column) or "blank" for case in data_set.cases)
        if len(value_counts) <= _MAX_LISTED_SUBGROUP_VALUE_COUNT:
            text = ", ".join(f"{value} ({count:,})" for value, count in sorted(value_counts.items()))
        else:
            text = f"{len(value_counts):,} values"
        properties.append((f"Subgroup {column}", text))
    return properties


def _describe_classes(inspection: Inspection) -> list[tuple[str, str]]:
    properties = []
    for (name, unit), lesions in inspection.lesions.groupby(["class", "unit"]):
        counts = f"{_format_count(len(lesions), 'lesion')} in {_format_count(lesions['case'].nunique(), 'case')}"
        diameters = (
            f"diameter {_format_range(lesions['diameter'], 3)} {unit}, median {lesions['diameter'].median():.3g}"
        )
        properties.append((f"Class {name}", f"{counts}; {diameters}{_format_absences(inspection, name)}"))
    labelled_classes = set(inspection.lesions["class"])
    absent_classes = [name for name in inspection.data_set.class_names.values() if name not in labelled_classes]
    return properties + [
        (f"Class {name}", f"in no case{_format_absences(inspection, name)}") for name in absent_classes
    ]


def _format_absences(inspection: Inspection, class_name: str) -> str:
    counts = {"empty": inspection.empty_counts[class_name], "not drawn": inspection.undrawn_counts[class_name]}
    return "".join(f"; {state} in {_format_count(count, 'case')}" for state, count in counts.items() if count)


def _describe_mismatches(inspections: Sequence[Inspection], near_duplicate_count: int) -> list[str]:
    mismatches = list(describe_dataset_mismatches(*inspections))
    if near_duplicate_count:
        mismatches.append(
            f"Images of the second that copy one of the first: {near_duplicate_count:,}; see near_duplicates.csv."
        )
    return mismatches


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_range(values: pd.Series, significant_digits: int) -> str:
    low = f"{values.min():.{significant_digits}g}"
    high = f"{values.max():.{significant_digits}g}"
    return low if low == high else f"{low} to {high}"


def _format_axis_ranges(cases: pd.DataFrame, quantity: str) -> str:
    """Format the columns `<quantity>_x`, `_y` and `_z`, such as "512 x 512 x (80 to 120)"."""
    columns = [cases[f"{quantity}_{axis}"] for axis in "xyz"]
    ranges = [_format_range(column, 5) for column in columns if column.notna().any()]
    return " x ".join(f"({text})" if " " in text else text for text in ranges)


@use_figure_style
def _render_histograms(measures_by_dataset: Sequence[dict[str, pd.Series]]) -> str:
    """Return an image element with a histogram of each measure that varies, or "" if none does."""
    pooled_measures = {}
    for title in dict.fromkeys(title for measures in measures_by_dataset for title in measures):
        values = pd.concat([measures[title] for measures in measures_by_dataset if title in measures])
        if np.ptp(values) > _MIN_RELATIVE_RANGE * values.abs().max():
            pooled_measures[title] = values
    if not pooled_measures:
        return ""
    row_count = math.ceil(len(pooled_measures) / _HISTOGRAMS_PER_ROW)
    figure = create_figure(11, 2 * row_count)
    for subplot_number, (title, values) in enumerate(pooled_measures.items(), 1):
        axes = figure.add_subplot(row_count, _HISTOGRAMS_PER_ROW, subplot_number)
        for measures, colour, name in zip(measures_by_dataset, COLOURS, ("first", "second"), strict=False):
            if title in measures:
                counts, edges = np.histogram(measures[title], _HISTOGRAM_BIN_COUNT, (values.min(), values.max()))
                axes.stairs(100 * counts / counts.sum(), edges, fill=True, alpha=0.6, color=colour, label=name)
        axes.set(xlabel=title, ylabel="%")
        if subplot_number == 1 and len(measures_by_dataset) > 1:
            axes.legend()
    return render_inline_svg(figure, "Histograms of the images' and lesions' measures")


def _render_thumbnails(inspection: Inspection) -> list[tuple[str, str]]:
    """Return the name and the thumbnail's data URI of readable cases, evenly spaced over the data set."""
    readable_names = set(inspection.cases["case"])
    cases = [case for case in inspection.data_set.cases if case.name in readable_names]
    indices = np.linspace(0, len(cases) - 1, min(len(cases), _MAX_THUMBNAIL_COUNT)).round().astype(int)
    return [(cases[index].name, encode_data_uri(_render_thumbnail(cases[index]))) for index in indices]


def _render_thumbnail(case: Case) -> bytes:
    """Return a JPEG of the slice with the largest labelled area, whole and as a close-up."""
    image = load_image(case.image)
    is_volume = len(image.shape) == 3
    label = np.zeros(image.shape, np.uint8)
    label_caption = "no label"
    try:
        if case.label:
            label = load_label(case.label, image)
            label_caption = "" if label.any() else "empty label"
    except InputError:
        label_caption = "faulty label"
    intensities = np.atleast_3d(image.array[0])
    layers = get_layers(label, len(image.shape)).reshape(-1, *intensities.shape)
    z = int(np.count_nonzero(layers, axis=(0, 1, 2)).argmax()) if label.any() else intensities.shape[2] // 2
    label_slice = layers[..., z]
    tiles = []
    for region in (np.zeros(label_slice.shape[1:], bool), label_slice.any(axis=0)):
        viewport = choose_viewport(region, image.affine, is_volume)
        tiles.append(overlay_contours(render_grey_tile(intensities[..., z], viewport), viewport, label_slice, None))
    return render_tile_grid([tiles], [[f"slice {z}" if is_volume else "", label_caption]])

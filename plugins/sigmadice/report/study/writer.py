"""Write a study's models.csv, summary.json, tables/, figures/ and report.html from its stored tables."""

from pathlib import Path

from sigmadice.io.files import convert_to_json_value, read_json, write_json
from sigmadice.io.manifest import Manifest
from sigmadice.report.figures import encode_data_uri, render_inline_svg, save_figure
from sigmadice.report.ownership import track_report_files
from sigmadice.report.page import write_page
from sigmadice.report.study.directory import StoredStudy, read_stored_study
from sigmadice.report.study.exports import write_tables
from sigmadice.report.study.methods import format_methods_paragraph
from sigmadice.report.study.plots import MAX_BAR_COUNT, MAX_LINE_COUNT, MAX_SOURCE_COUNT, draw_study_figures
from sigmadice.report.study.results import format_test_set_name
from sigmadice.report.study.summary import summarise_study
from sigmadice.stats.contrasts import MIN_PATIENT_COUNT
from sigmadice.stats.endpoints import MIN_PATIENT_COUNT_FOR_SIGMA
from sigmadice.stats.scores import StudyScores


def write_study_report(directory: Path, margin: float | None = None) -> Path:
    """Analyse a study's tables, and write its report into the same directory.

    Args:
        directory: the study's output directory. Only results.csv is required.
        margin: overrides the study's equivalence margin, the smallest difference in Dice that matters.

    Returns:
        The path of report.html.

    Raises:
        InputError: if results.csv is missing, a table is invalid, or `margin` is not between 0 and 1.
    """
    study = read_stored_study(directory, margin)
    with track_report_files(directory) as manifest:
        return _write_report_files(study, manifest)


def format_study_outcome(report_path: Path) -> str:
    """Describe a finished study for the terminal.

    Args:
        report_path: a result of `write_study_report`.

    Returns:
        One line for each scenario's verdict, then the finding with its advice, and last the report's path.
    """
    summary = read_json(report_path.with_name("summary.json"))
    lines = [
        f"{name}: {scenario['verdict']}. {scenario['evidence']}" for name, scenario in summary["scenarios"].items()
    ]
    lines.append(" ".join(summary["answer"][key] for key in ("finding", "action", "next_step")).strip())
    text = "\n".join(lines).translate({ord("\N{MINUS SIGN}"): "-", ord("\N{NO-BREAK SPACE}"): " "})
    return f"{text}\nReport: {report_path}"


def _write_report_files(study: StoredStudy, manifest: Manifest) -> Path:
    directory = study.directory
    results = study.results
    test_rows = results.table[results.table["is_test"]]
    scores = results.compute_test_scores()
    class_groups = test_rows.groupby("class")
    scores_by_class = {
        results.classes[class_code]: StudyScores.from_table(rows, results.mixes) if len(class_groups) > 1 else scores
        for class_code, rows in class_groups
    }
    summary = summarise_study(study, scores, scores_by_class)
    summary["methods"] = format_methods_paragraph(summary)
    summary["files"] = write_tables(study, summary, scores, scores_by_class)
    plots = {}
    for name, figure in draw_study_figures(summary):
        if figure is not None:
            plots[name] = render_inline_svg(figure, name.replace("_", " "))
            save_figure(figure, directory / "figures" / name)
            summary["files"] += [f"figures/{name}.pdf", f"figures/{name}.png"]
    _remove_stale_files(directory, summary["files"], manifest)
    write_json(directory / "summary.json", convert_to_json_value(summary))
    return write_page(
        directory / "report.html",
        "study.html",
        **{key: value for key, value in summary.items() if key != "version"},
        plots=plots,
        format_test_set_name=format_test_set_name,
        audit=study.description.get("audit"),
        encode_preview=lambda relative_path: encode_data_uri((directory / relative_path).read_bytes()),
        min_patient_count={"mean": MIN_PATIENT_COUNT, "sigma": MIN_PATIENT_COUNT_FOR_SIGMA},
        max_count={"bars": MAX_BAR_COUNT, "lines": MAX_LINE_COUNT, "sources": MAX_SOURCE_COUNT},
    )


def _remove_stale_files(directory: Path, written_paths: list[str], manifest: Manifest) -> None:
    """Remove the figures and tables that the previous report listed as its own, and this one did not write."""
    listing_path = directory / "tables" / ".written.json"
    previous_paths = read_json(listing_path) if listing_path.exists() else []
    stale_paths = set(previous_paths) - set(written_paths)
    for path in [*directory.glob("figures/*"), *directory.glob("tables/*")]:
        relative_path = path.relative_to(directory).as_posix()
        if relative_path in stale_paths:
            manifest.remove_file(relative_path)
    write_json(listing_path, written_paths)

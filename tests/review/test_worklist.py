"""The worklist page and summary.json of a run, as text and in a browser."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sigmadice.io.files import sanitize_filename
from sigmadice.io.tables import write_table
from sigmadice.report.preview import render_preview
from sigmadice.report.worklist import writer
from sigmadice.review.calibration import fit_calibration
from sigmadice.review.flags import describe_rule, flag_cases
from sigmadice.runs.reader import StoredRun

LABEL_COLUMNS = ["dice", "surface_dice", "hd95", "label_volume"]
MARKUP = '</td><script>document.title = "run"</script>$x^$'


@pytest.fixture
def write_report(write_run, make_image, tmp_path):
    """A function that flags a run and writes its worklist. It returns the results, the summary and the page's path."""

    def write_run_report(run, calibration=None):
        results = flag_cases(run.results, run.inputs, calibration)
        write_run(StoredRun(run.settings | {"review": describe_rule(calibration)}, results, run.inputs), tmp_path)
        pixels = make_image(np.random.default_rng(0), 64).array[0]
        preview = render_preview(pixels, pixels > 120, pixels, None, np.eye(4))
        (tmp_path / "previews").mkdir(exist_ok=True)
        for case in run.inputs["case"]:
            (tmp_path / "previews" / f"{sanitize_filename(case)}.jpg").write_bytes(preview)
        page = writer.write_worklist(tmp_path)
        return results, json.loads((tmp_path / "summary.json").read_text()), page

    return write_run_report


def test_summary_statistics_match_the_results_table(make_run, write_report):
    calibration = fit_calibration(make_run(100, classes=("a", "b")), 0.8, level=0.6)
    results, summary, page = write_report(make_run(100, 1, ("a", "b")), calibration)
    cleared_cases = [rows for _, rows in results.groupby("case") if not rows["review"].any()]
    unacceptable_count = sum(rows["dice"].min() < 0.8 for rows in cleared_cases)
    assert summary["clearance"]["evidence"] == "this run"
    assert summary["clearance"]["cleared"]["count"] == len(cleared_cases)
    assert summary["clearance"]["record"]["unacceptable_of_cleared"]["count"] == unacceptable_count > 0
    assert summary["bound_held"]["dice"]["count"] == (results["dice"] >= results["dice_lower"]).sum()
    assert f"{unacceptable_count} of {len(cleared_cases)};" in page.read_text()
    areas = summary["aurc"]
    assert areas["perfect order"] < areas["predicted Dice"] < areas["mean entropy"]


def read_page_rows(page):
    """Return the rank, case, status and numbers of each row of the page's table."""
    rows = []
    for status, cells in re.findall(r'<tr data-status="(\w+)".*?>(.*?)</tr>', page.read_text(), re.DOTALL):
        rank, _, *numbers = map(float, re.findall(r'data-value="(.*?)"', cells))
        rows.append((rank, re.search("<strong>(.*?)</strong>", cells)[1], status, numbers))
    return rows


@pytest.mark.parametrize(
    ("metric", "acceptable", "order_description"),
    [
        (None, None, "lowest agreement"),
        ("dice", 0.6, "lowest predicted Dice"),
        ("hd95", None, "highest predicted HD95"),
    ],
)
def test_page_has_the_order_and_the_counts_that_it_states(
    make_run, write_report, metric, acceptable, order_description
):
    calibration = metric and fit_calibration(make_run(40, 0, ("a", "b")), acceptable, metric=metric)
    run = make_run(25, 1, ("a", "b"))
    run.results.loc[[3, 20], ["volume", "found"]] = [0, 0.1]
    run.inputs.loc[[5, 7], "modality"] = "CT"
    results, summary, page = write_report(run, calibration)
    column, sign = {None: ("agreement", 1), "dice": ("dice_predicted", 1), "hd95": ("hd95_predicted", -1)}[metric]
    expected = sorted(
        (not rows["unusual"].any(), not rows["review"].any(), (sign * rows[column]).min(), case)
        for case, rows in results.groupby("case")
    )
    unflagged_status = "unassessed" if acceptable is None else "cleared"
    ranks, cases, statuses, numbers = zip(*read_page_rows(page), strict=True)
    assert list(cases) == [key[-1] for key in expected] == results["case"].unique().tolist()
    assert list(ranks) == results["rank"].unique().tolist() == list(range(1, len(cases) + 1))
    assert [sign * values[0 if metric else -2] for values in numbers] == pytest.approx([key[2] for key in expected])
    assert list(statuses) == [unflagged_status if key[1] else "review" for key in expected]
    assert order_description in page.read_text()
    counts = [statuses.count(status) for status in ("review", "unassessed", "cleared")]
    assert [summary[name] for name in ("to_review", "unassessed", "cleared")] == counts
    assert 4 <= counts[0] < len(cases)
    assert "<h1>Worklist: {} to review, {} unassessed, {} cleared</h1>".format(*counts) in page.read_text()
    assert "±" not in page.read_text()


@pytest.mark.parametrize("acceptable", [None, 0.6])
def test_run_without_status_columns_gets_the_same_page(make_run, write_report, tmp_path, acceptable):
    results, _, page = write_report(
        make_run(10, 1, ("a", "b")), fit_calibration(make_run(30, 0, ("a", "b")), acceptable)
    )
    expected = read_page_rows(page)
    write_table(tmp_path / "results.csv", results.drop(columns=["status", "case_status"]).sort_values("class"))
    assert read_page_rows(writer.write_worklist(tmp_path)) == expected


def test_calibration_cases_are_excluded_from_the_evaluation(make_run, write_report):
    run = make_run(30)
    _, summary, page = write_report(run, fit_calibration(run, 0.7))
    assert (summary["clearance"]["evidence"], summary["bound_held"], summary["aurc"]) == ("calibration", {}, {})
    assert "used for calibration" in page.read_text()


def test_unlabelled_run_takes_its_error_rate_from_the_calibration(make_run, write_report):
    run = make_run(5, 1)
    calibration = fit_calibration(make_run(60), 5, metric="hd95")
    _, summary, page = write_report(replace(run, results=run.results.drop(columns=LABEL_COLUMNS)), calibration)
    assert summary["clearance"]["record"]["cleared"]["total"] == len(calibration.trials)
    assert "Estimated on calibration cases" in page.read_text()


def test_no_case_is_cleared_without_a_calibration(make_run, write_report):
    _, summary, page = write_report(make_run(1))
    assert summary["clearance"] is None
    assert ">cleared<" not in page.read_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_single_case_run_reports_the_skipped_input_checks(make_run, write_report, is_calibrated):
    calibration = fit_calibration(make_run(30), 0.5) if is_calibrated else None
    results, summary, page = write_report(make_run(1, 1, max_image_count=1), calibration)
    assert (results["rank"].tolist(), summary["unusual"]["count"]) == ([1], 0)
    assert "1 case of 1 patient." in page.read_text()
    assert ("texture were not checked" in page.read_text()) != is_calibrated


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_run_without_images_reports_that_inputs_were_not_checked(make_run, write_report, is_calibrated):
    run = make_run(12, 1)
    calibration = fit_calibration(make_run(30)) if is_calibrated else None
    results, summary, page = write_report(replace(run, inputs=run.inputs[["case", "patient", "digest"]]), calibration)
    assert not results["review"].any() and summary["unusual"] is None
    assert "Inputs were not checked" in page.read_text()


def test_labelled_run_has_a_reliability_diagram(make_run, write_report, tmp_path):
    bins = {"bin": [0, 4, 9], "voxels": [300, 0, 100], "probability": [0.1, None, 0.9], "observed": [0.1, None, 0.5]}
    write_table(tmp_path / "reliability.csv", pd.DataFrame(bins).assign(**{"class": MARKUP}))
    run = make_run(3, classes=(MARKUP,), max_image_count=1)
    _, summary, page = write_report(replace(run, results=run.results.assign(ece=[0.1, 0.3, None])))
    assert summary["classes"][0]["ece"] == pytest.approx(0.2)
    assert 'alt="Reliability diagram"' in page.read_text()


def test_run_in_which_every_case_failed_lists_the_causes(make_run, write_report, tmp_path):
    write_table(tmp_path / "failures.csv", pd.DataFrame([{"case": "a", "file": "a.png", "cause": "is truncated"}]))
    run = make_run(13)
    _, summary, page = write_report(StoredRun(run.settings, pd.DataFrame(), run.inputs[:0]), fit_calibration(run, 0.7))
    assert (summary["cases"], summary["failed"]) == (0, 1)
    assert "is truncated" in page.read_text()


def test_previews_beyond_the_size_limit_become_links(make_run, write_report, monkeypatch):
    monkeypatch.setattr(writer, "MAX_PREVIEW_BYTES", 40_000)
    results, _, page = write_report(make_run(10, max_image_count=1))
    linked_cases = re.findall(r'href="previews/(.*?)\.jpg"', page.read_text())
    assert 0 < len(linked_cases) < 10
    assert linked_cases == results["case"].tolist()[-len(linked_cases) :]


@pytest.fixture
def browser_page():
    """An offline Chromium page. A script error, a console message or a request for another file fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.url.endswith("report.html") or errors.append(request.url))
        yield page
        browser.close()
    assert not errors


def get_visible_cases(browser_page):
    return browser_page.locator("#cases tbody tr:not([hidden]) strong").all_inner_texts()


@pytest.mark.slow
def test_large_worklist_sorts_filters_and_opens_previews(make_run, write_report, browser_page):
    classes = tuple(f"organ {index}" for index in range(100))
    run = make_run(2000, 1, classes, max_image_count=1)
    run.results.loc[run.results["case"] == "case1-7", "agreement"] = np.nan
    results, _, page = write_report(run, fit_calibration(make_run(40, 0, classes), 0.6))
    cases = results.drop_duplicates("case")
    browser_page.goto(page.as_uri())
    assert get_visible_cases(browser_page) == cases["case"].tolist()[:50]

    browser_page.get_by_role("button", name="#").click()
    assert get_visible_cases(browser_page) == cases["case"].tolist()[::-1][:50]
    browser_page.get_by_role("button", name="Status").click()
    assert get_visible_cases(browser_page) == cases["case"].tolist()[:50]

    browser_page.get_by_role("button", name="Agreement").click()
    assert get_visible_cases(browser_page) == cases.sort_values("agreement", na_position="first")["case"].tolist()[:50]
    browser_page.get_by_role("button", name="Agreement").click()
    assert get_visible_cases(browser_page)[0] == cases.loc[cases["agreement"].idxmax(), "case"]

    browser_page.check("#flagged-only")
    assert browser_page.inner_text("#row-count") == f"Showing 50 of {(cases['case_status'] == 'review').sum()}"
    browser_page.click("#show-more")
    assert len(get_visible_cases(browser_page)) == 250
    browser_page.uncheck("#flagged-only")
    browser_page.fill("#search", cases["case"].iloc[-1].upper())
    assert cases["case"].iloc[-1] in get_visible_cases(browser_page)

    browser_page.locator("tr:not([hidden]) .preview").first.click()
    browser_page.wait_for_function("() => document.querySelector('dialog[open] img').naturalWidth > 0")
    assert browser_page.inner_text("dialog strong") == get_visible_cases(browser_page)[0]


@pytest.mark.slow
def test_user_text_is_escaped_in_the_browser(make_run, write_report, browser_page, tmp_path):
    write_table(tmp_path / "failures.csv", pd.DataFrame([{"case": MARKUP, "file": MARKUP, "cause": MARKUP}]))
    run = make_run(1, classes=(MARKUP, "b"), max_image_count=1)
    identifiers = {"case": MARKUP, "patient": MARKUP}
    _, _, page = write_report(
        StoredRun(
            run.settings | {"notes": [MARKUP]}, run.results.assign(**identifiers), run.inputs.assign(**identifiers)
        )
    )
    browser_page.goto(page.as_uri())
    browser_page.click(".preview")
    assert get_visible_cases(browser_page) == [MARKUP] == browser_page.locator(".note").all_inner_texts()
    assert browser_page.title().startswith("Worklist")

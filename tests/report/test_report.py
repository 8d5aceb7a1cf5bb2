"""The HTML report, checked in a browser, and its plots."""

import base64
import re
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from tabular import make_loans, make_mixed_loans

import torchlogit
from torchlogit import InputError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP_TEXT = "<img src=x onerror=alert(1)>$\\frac$ _\x07 汉"
PLOTS = ["effects", "words", "regions", "confusion", "calibration", "roc", "precision_recall"]
PLOTS += ["threshold", "cross_validation", "loss"]


@pytest.fixture(scope="module")
def frame():
    frame = make_mixed_loans((f"_{MARKUP_TEXT}", "good")).replace("west", MARKUP_TEXT)
    return frame.rename(
        columns={"outcome": "</title><script>alert(1)</script>", "age": MARKUP_TEXT}
    )


@pytest.fixture(scope="module")
def model(frame):
    return torchlogit.fit(frame, frame.columns[2], by="region")


@pytest.mark.skipif(not CHROMIUM, reason="no Chromium")
def test_report_renders_without_scripts_or_requests(model, tmp_path):
    model.report(path := tmp_path / "report.html", show_rows=True)
    requests, error_events = [], []
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in "dialog", "console", "pageerror":
            page.on(event, error_events.append)
        page.goto(path.as_uri())
        assert page.title() == "Predicting </title><script>alert(1)</script>"
        assert page.eval_on_selector_all("figure", "all => all.map(x => x.id)") == PLOTS
        is_rendered = page.eval_on_selector_all("img", "all => all.map(x => x.naturalWidth > 0)")
        assert is_rendered == [True] * len(PLOTS)
        assert f"test rows is {model.test.accuracy:.0%}" in page.inner_text("#summary")
        assert "<img src=x" in page.inner_text("#misclassifications")
        assert page.locator("script").count() == 0
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert error_events == []


def test_rows_are_shown_only_on_request(model, frame, tmp_path):
    path, misclassified = tmp_path / "report.html", model.report_data.misclassifications[0]
    assert frame.iloc[misclassified.row, 2] == misclassified.actual != misclassified.predicted
    for show_rows in False, True:
        model.report(path, show_rows=show_rows)
        page = path.read_text()
        images = b"".join(map(base64.b64decode, re.findall(r'base64,([^"]*)', page))).decode()
        assert f"<td>{misclassified.row}</td>" in page
        assert (frame.note[misclassified.row] in page + images) == show_rows
        assert ("The dots are test rows" in page) == show_rows
        assert frame.id[misclassified.row] not in page
    model.save(saved := tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="holds no rows"):
        torchlogit.load(saved).report(path, show_rows=True)


@pytest.mark.parametrize("name", PLOTS)
def test_plot_draws_on_the_given_axes(model, name):
    ax = plt.subplots()[1]
    assert model.plot(name, ax) is ax
    assert ax.has_data()
    plt.close("all")


def test_subgroups_of_one_row_are_not_named():
    model = torchlogit.fit(make_mixed_loans(), "outcome", by="id")
    assert list(model.test.subgroups["id"]) == ["(all others)"]


def test_roc_plot_has_the_test_auc():
    model = torchlogit.fit(make_loans(), "outcome")
    false_positive_rate, recall = model.plot("roc").lines[0].get_data()
    plt.close("all")
    assert np.trapezoid(recall, false_positive_rate) == pytest.approx(model.test.auc, abs=1e-4)


def test_unavailable_or_unknown_plot_is_an_error():
    model = torchlogit.fit(make_loans(("a", "b", "c")), "outcome")
    with pytest.raises(InputError, match="'threshold' needs two classes"):
        model.plot("threshold")
    with pytest.raises(InputError, match="The plots are roc, "):
        model.plot("pie")


def test_concurrent_reports_are_identical_and_leave_global_state_unchanged(model, tmp_path):
    model.report(expected_path := tmp_path / "expected.html")
    settings, filters = dict(plt.rcParams), list(warnings.filters)
    paths = [tmp_path / f"{index}.html" for index in range(3)]
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(model.report, paths))
    assert [path.read_bytes() for path in paths] == [expected_path.read_bytes()] * len(paths)
    assert (dict(plt.rcParams), warnings.filters) == (settings, filters)

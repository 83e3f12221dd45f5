"""report.html in headless Chromium."""

import shutil
from dataclasses import replace

import pytest

from bisect_trt.report.html import render_report
from tests.report import shown_results as made

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a result's page. The test fails if the page complains, opens a dialog or fetches anything."""
    page, path, trouble = browser.new_page(offline=True), tmp_path / "report.html", []
    page.set_default_timeout(15_000)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url != path.as_uri() and trouble.append(request.url))

    def open_(result, charts):
        path.write_text(render_report(result), "utf-8")
        page.goto(path.as_uri())
        if charts:
            page.wait_for_selector(f"body[data-drawn='{charts}']")
        return page

    yield open_
    page.close()
    assert trouble == []


def middle_of_frame(page):
    return page.evaluate("Bokeh.index.roots.filter(view => view.frame)[1].frame.bbox.hcenter")


def positions(page):
    return [int(text) for text in page.locator("#tensors td:first-child").all_text_contents()]


def test_the_table_sorts_searches_and_shows_more(open_report):
    page = open_report(made.overflow(tensors=made.tensors(250)), charts=3)
    assert positions(page) == list(range(1, 201))
    page.click("#more")
    assert positions(page) == list(range(1, 251))
    page.click("#tensors >> text=Engine error")
    # Inf and NaN are the worst, and a tensor that was not seen comes last either way.
    assert positions(page)[:3] == [4, 5, 250]
    page.click("#tensors >> text=Engine error")
    assert positions(page)[:2] == [1, 2]
    page.fill("#search", "POW")
    assert positions(page) == [4]


def test_markup_in_a_name_stays_text(open_report):
    name = made.MARKUP
    result = made.faulty(
        made.finding(name, explanation=name, repeats=(name,), reproducer=made.reproducer(name, message=name)),
        name=name,
        cure=made.cure(name),
        notes=(name,),
        left_in_fp32={name: name},
        tensors=(replace(made.tensors(4, name)[3], name=name),),
    )
    page = open_report(result, charts=3)
    # The only tensor's bar is in the middle of the chart, and pointing at it shows its name.
    page.locator("[data-chart=range] .bk-events").hover(position={"x": middle_of_frame(page), "y": 130})
    page.wait_for_selector(".bk-tooltip-content b")
    for selector in (".bt-verdict", "#tensors", ".graph .culprit title", "pre", ".bk-tooltip-content"):
        assert name in page.locator(selector).text_content()
    assert page.locator("img").count() == 0


def test_charts_follow_the_theme_and_a_further_finding_draws_when_opened(open_report):
    page = open_report(made.faulty(made.finding(), made.miscompile(node="n9")), charts=3)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.click("details:not([open]) summary")
    page.wait_for_selector("body[data-drawn='4']")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.locator(".bk-Figure").count() == 4


def test_the_emulator_shows_no_engine_error(open_report):
    page = open_report(made.healthy(runtime=made.EMULATOR), charts=2)
    assert "Engine error" not in page.text_content("#tensors")


def test_a_build_failure_has_its_verdict_and_its_graph_with_shapes(open_report):
    page = open_report(made.build_failure(), charts=0)
    assert page.inner_text("body").startswith("Build failure: graph in fp16")
    assert page.locator(".culprit text").all_text_contents() == ["Pow (blamed)", "n3", "float16[2, 8]"]
    assert page.locator(".arrows path").count() == 7
    tops = [page.locator(f".graph .{kind}").bounding_box()["y"] for kind in ("input", "culprit", "output")]
    assert tops == sorted(set(tops))

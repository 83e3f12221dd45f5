"""report.html in headless Chromium."""

import math
import re
import shutil
from dataclasses import replace

import pytest

from bisect_trt.report.commands import autocast_command
from bisect_trt.report.drawing import MOST_NODES
from bisect_trt.report.html import render_report
from bisect_trt.settings import Runtime
from tests.report import saved_results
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

    def open_(result, width=1280):
        path.write_text(render_report(result), "utf-8")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        if result.findings and result.findings[0].reproducer:
            page.wait_for_selector(".graph rect")
        return page

    yield open_
    page.close()
    assert trouble == []


def drawn(page, chart, style):
    return page.locator(f"[data-chart={chart}] > svg .{style}")


def points(page, chart, style):
    """Where each mark of a series is, in the pixels of its chart."""
    path = drawn(page, chart, style).get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"M([\d.]+),([\d.]+)", path)]


def tick_heights(page, chart):
    return {
        tick.text_content(): float(tick.get_attribute("y")) for tick in drawn(page, chart, "y-tick").all()
    }


def point_at(page, chart, point):
    page.locator(f"[data-chart={chart}] > svg").hover(position=dict(zip("xy", point, strict=True)))
    return page.locator("#hover")


def drag(page, chart, start, end):
    point_at(page, chart, (start, 100))
    page.mouse.down()
    point_at(page, chart, (end, 100))
    page.mouse.up()


def legend(page, chart):
    return page.locator(f"[data-chart={chart}] .legend li").all_text_contents()


def lies_within(locator, width, height=math.inf):
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= width and box["y"] + box["height"] <= height


def positions(page):
    return [int(text) for text in page.locator("#tensors td:first-child").all_text_contents()]


def test_the_table_sorts_searches_and_shows_more(open_report):
    page = open_report(made.overflow(tensors=made.tensors(250)))
    assert positions(page) == list(range(1, 201))
    page.click("#more")
    assert positions(page) == list(range(1, 251))
    page.click("#tensors >> text=Engine with tensors marked")
    # Inf and NaN are the worst, and a tensor that was not seen comes last either way.
    assert positions(page)[:3] == [4, 5, 250]
    page.click("#tensors >> text=Engine with tensors marked")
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
    page = open_report(result)
    point_at(page, "range", points(page, "range", "unfit")[0])
    for selector in (".bt-verdict", "#tensors", ".graph .culprit title", "pre", "#hover"):
        assert name in page.locator(selector).text_content()
    assert page.locator("img").count() == 0


def test_charts_follow_the_theme(open_report):
    page = open_report(made.overflow())
    dots, stroke = drawn(page, "error", "engine"), "path => getComputedStyle(path).stroke"
    light = dots.evaluate(stroke)
    page.emulate_media(color_scheme="dark")
    assert dots.evaluate(stroke) != light


def test_a_further_finding_draws_when_opened(open_report):
    page = open_report(made.faulty(made.finding(), made.miscompile(node="n9")))
    page.click("details:not([open]) summary")
    playwright.expect(page.locator(".graph[data-finding='1'] .culprit")).to_be_visible()
    playwright.expect(page.locator(".map[data-finding='1'] .wrong")).to_have_count(3)


def test_the_map_puts_wrong_elements_at_their_indices(open_report):
    page = open_report(made.overflow())
    frame, first = (
        drawn(page, "map", "frame").bounding_box(),
        drawn(page, "map", "wrong").first.bounding_box(),
    )
    assert (first["x"] - frame["x"]) / frame["width"] == pytest.approx(3 / 8, abs=0.01)
    assert (first["y"] - frame["y"]) / frame["height"] == pytest.approx(1 / 2, abs=0.01)


def test_errors_lie_on_a_log_scale_with_rows_for_exact_and_inf(open_report):
    page = open_report(made.long_names())
    heights, engine = tick_heights(page, "error"), points(page, "error", "engine")
    expected = [heights["exact"], heights["inf or NaN"], heights["inf or NaN"]]
    assert [engine[index][1] for index in (0, 3, 4)] == pytest.approx(expected, abs=1)
    assert points(page, "error", "emulator")[1][1] == pytest.approx(heights["1e-4"], abs=1)
    # The sixth tensor has no dot, as the engine's was not seen.
    for style, index in ("blamed", 3), ("symptom", 5), ("repeat", 8):
        assert points(page, "error", style) == [engine[index]]


@pytest.mark.parametrize("chart", ["error", "range"])
def test_dragging_zooms_and_the_button_resets(open_report, chart):
    page = open_report(made.overflow())
    style = {"error": "emulator", "range": "fits"}[chart]
    whole, reset = points(page, chart, style), page.locator(f"[data-chart={chart}] button")
    assert reset.is_hidden()
    drag(page, chart, whole[-1][0] + 5, whole[-4][0] - 5)
    zoomed = points(page, chart, style)
    assert len(zoomed) == 4
    assert "Add_20_output_0" in point_at(page, chart, zoomed[0]).inner_text()
    reset.click()
    assert points(page, chart, style) == whole


def test_twenty_thousand_tensors_make_few_elements_and_the_blamed_one_can_be_pointed_at(open_report):
    page = open_report(made.overflow(tensors=made.tensors(20_000)))
    assert page.locator(".chart *").count() < 300
    assert len(points(page, "error", "engine")) < 2000
    assert len(points(page, "range", "fits")) < 2000
    assert "n3 (Pow)" in point_at(page, "error", points(page, "error", "blamed")[0]).inner_text()


def test_a_fault_that_marking_hides_shows_in_the_chart_and_the_table(open_report):
    page = open_report(made.hidden_by_marking())
    heights, [diamond] = tick_heights(page, "error"), points(page, "error", "unmarked")
    assert heights["1000"] < diamond[1] < heights["100"]
    assert {"Engine with tensors marked", "Engine as you build it"} <= set(legend(page, "error"))
    figures = point_at(page, "error", diamond).inner_text()
    assert "Engine with tensors marked: error 0.005" in figures
    assert "Engine as you build it: error 146" in figures
    page.click("#tensors >> text=Engine as you build it")
    assert page.locator("#tensors tbody tr").first.locator("td").all_text_contents()[-3:-1] == [
        "0.005",
        "146",
    ]
    assert "Marking hides a fault" in page.inner_text("body")


@pytest.mark.parametrize(
    ("runtime", "engines"), [(made.EMULATOR, []), (Runtime("observed"), ["Engine (saved tensors)"])]
)
def test_no_build_is_named_where_none_was_made(open_report, runtime, engines):
    output = replace(made.healthy().outputs[0], name=made.healthy().tensors[-1].name)
    page = open_report(made.healthy(runtime=runtime, outputs=(output,)))
    builds = ["Emulator (rounding alone)", *engines]
    assert page.locator("#tensors th small").all_text_contents() == legend(page, "error") == builds


@pytest.mark.parametrize("runtime", [made.RTX, saved_results.TENSORRT_11], ids=["rtx", "expected_bin"])
def test_every_file_of_the_folder_is_linked(open_report, tmp_path, runtime):
    result = replace(saved_results.whole_result(), runtime=runtime)
    result.save(tmp_path)
    files = {path.as_uri() for path in tmp_path.rglob("[!.]*") if path.is_file() and path.suffix != ".html"}
    page = open_report(result)
    assert set(page.locator("a").evaluate_all("links => links.map(link => link.href)")) == files
    assert page.locator(".bt-bad a").all_text_contents() == ["minimal.onnx", "fixed.onnx", "issue.md"]


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_a_command_is_copied_whole(open_report, has_clipboard_api):
    result = made.overflow(cure=made.cure(*(f"/{has_clipboard_api}.{i}/Pow" for i in range(100))))
    page = open_report(result)
    if not has_clipboard_api:
        page.evaluate("delete Navigator.prototype.clipboard")
    page.click("dt:text('AutoCast') + dd button")
    page.wait_for_selector("button:text('Copied')")
    page.press("#search", "ControlOrMeta+V")
    assert page.input_value("#search") == autocast_command(result)


@pytest.mark.parametrize("width", [390, 1440])
def test_the_hover_stays_in_the_window(open_report, width):
    page = open_report(made.long_names(), width)
    for point in points(page, "error", "emulator")[::11]:
        hover = point_at(page, "error", point)
        assert "MatMul" in hover.inner_text()
        assert lies_within(hover, width, 800)
        assert hover.evaluate("box => box.scrollWidth <= box.clientWidth")
    page.mouse.move(0, 0)
    assert hover.is_hidden()


def test_sorting_and_searching_return_to_the_first_row(open_report):
    page = open_report(made.overflow(tensors=made.tensors(250)))
    scroller = page.locator(".scroll:has(#tensors)")
    for change in (lambda: page.click("#tensors >> text=Largest"), lambda: page.fill("#search", "add")):
        assert scroller.evaluate("box => { box.scrollTop = 3000; return box.scrollTop }") == 3000
        change()
        assert scroller.evaluate("box => box.scrollTop") == 0


@pytest.mark.parametrize("width", [390, 640])
def test_a_narrow_window_holds_the_page_its_legends_and_a_rows_name(open_report, width):
    page = open_report(made.long_names(), width)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    entries = page.locator(".legend li").all()
    assert len(entries) == 12
    assert all(lies_within(entry, width) for entry in entries)
    assert page.locator(".scroll:has(#tensors)").evaluate(
        "box => { box.scrollLeft = 9999; return box.scrollLeft }"
    )
    for cell in "#tensors td.name", "#tensors td:last-child":
        assert lies_within(page.locator(cell).first, width)


def test_charts_are_redrawn_when_the_window_narrows(open_report):
    page = open_report(made.overflow())
    page.set_viewport_size({"width": 500, "height": 800})
    playwright.expect(drawn(page, "error", "frame")).to_have_attribute("width", re.compile(r"^3\d\d$"))


@pytest.mark.parametrize("mask", [None, 3e38], ids=["plain", "with_a_mask"])
def test_bars_in_bf16_are_not_stubs(open_report, mask):
    rows = [replace(row, dtype="bfloat16") for row in made.healthy().tensors]
    rows[0] = replace(rows[0], max_abs=mask or rows[0].max_abs)
    page = open_report(made.healthy(precision="bf16", tensors=tuple(rows)))
    bars = re.findall(r",(\d+)V(\d+)", drawn(page, "range", "fits").get_attribute("d"))
    assert len(bars) == len(rows)
    assert min(int(bottom) - int(top) for top, bottom in bars) > 40
    assert legend(page, "range")[-1] == "Limits of bf16: 1.2e-38 and 3.4e38 (both off the scale)"
    assert ("Runs above the scale" in legend(page, "range")) == bool(mask)


def test_a_bar_that_overflows_fp16_crosses_the_upper_limit(open_report):
    page = open_report(made.overflow())
    lower, upper = (line.bounding_box()["y"] for line in drawn(page, "range", "limit").all())
    assert drawn(page, "range", "unfit").bounding_box()["y"] < upper
    assert upper < drawn(page, "range", "fits").bounding_box()["y"] < lower


@pytest.mark.parametrize("width", [390, 1280])
def test_a_reproducer_with_eight_inputs_can_be_read(open_report, width):
    page = open_report(made.eight_inputs(), width)
    assert page.locator(".graph .input").count() == 8
    assert page.locator(".graph svg").evaluate("svg => 12 * svg.getScreenCTM().a") > 9.5
    assert all(lies_within(box, width) for box in page.locator(".graph rect").all())


@pytest.mark.parametrize("result", [made.eight_inputs(), made.tangle(MOST_NODES)], ids=["wide", "tangled"])
def test_no_box_overlaps_another_and_no_arrow_runs_through_one(open_report, result):
    page = open_report(result)
    covering_boxes = page.locator(".graph svg").evaluate("""svg => {
        const boxes = [...svg.querySelectorAll("rect")].map(rect => rect.getBoundingClientRect());
        const covering = ({ x, y }) => boxes.filter(box =>
            x > box.left + 2 && x < box.right - 2 && y > box.top + 2 && y < box.bottom - 2);
        const along = path => Array.from({ length: 100 }, (_, step) =>
            path.getPointAtLength(path.getTotalLength() * step / 100).matrixTransform(svg.getScreenCTM()));
        const corners = boxes.flatMap(box => [box.left + 3, box.right - 3].map(x => ({ x, y: box.top + 3 })));
        return [[...svg.querySelectorAll(".arrows path")].flatMap(along), corners]
            .map(points => [...new Set(points.map(point => covering(point).length))]);
    }""")
    assert covering_boxes == [[0], [1]]


def test_a_build_failure_has_its_verdict_and_its_graph_with_shapes(open_report):
    page = open_report(made.build_failure())
    assert page.inner_text("body").startswith("Build failure: graph in fp16")
    assert page.locator(".culprit text").all_text_contents() == ["Pow (blamed)", "n3", "float16[2, 8]"]
    assert page.locator(".arrows path").count() == 7
    tops = [page.locator(f".graph .{kind}").bounding_box()["y"] for kind in ("input", "culprit", "output")]
    assert tops == sorted(set(tops))

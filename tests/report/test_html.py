import re

import onnx
from markupsafe import escape

from bisect_trt.report.commands import autocast_command
from bisect_trt.report.drawing import MOST_NODES
from bisect_trt.report.html import render_report, render_summary
from tests.report import shown_results as made


def test_the_notebook_summary_has_no_script_and_styles_only_itself():
    fragment = render_summary(made.overflow(made.MARKUP))
    assert "<script" not in fragment
    assert "<img" not in fragment
    assert "<button" not in fragment
    assert "href" not in fragment
    styles = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", fragment, re.S)[1])
    selectors = [part.strip() for rule in re.findall(r"([^{}]+)\{", styles) for part in rule.split(",")]
    assert selectors
    assert all(selector.startswith(".bisect-trt") for selector in selectors)


def test_the_page_has_a_long_cure_whole():
    result = made.overflow(cure=made.cure(*(f"/block.{i}/Pow" for i in range(100))))
    assert escape(autocast_command(result)) in render_report(result)


def test_the_page_lists_nodes_left_in_fp32():
    assert "<td>n7<td>it has no fp16 form" in render_report(
        made.healthy(left_in_fp32={"n7": "it has no fp16 form"})
    )


def test_a_page_with_every_chart_is_small():
    assert len(render_report(made.overflow()).encode()) < 60_000


def test_the_page_has_a_build_failures_message():
    assert "Could not find any implementation" in render_report(made.build_failure())


def test_ten_thousand_tensors_take_under_three_megabytes():
    assert len(render_report(made.overflow(tensors=made.tensors(10_000))).encode()) < 3_000_000


def test_a_graph_too_large_to_read_is_not_drawn():
    reproducer = made.reproducer()
    reproducer.model.graph.node.extend(
        onnx.helper.make_node("Neg", ["x"], [f"t{i}"]) for i in range(MOST_NODES)
    )
    assert "too many nodes to draw" in render_report(made.faulty(made.finding(reproducer=reproducer)))

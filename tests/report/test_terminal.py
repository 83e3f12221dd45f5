import io
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from bisect_trt.report.commands import autocast_command, trtexec_cure_command
from bisect_trt.report.terminal import print_summary
from bisect_trt.result import Cure
from bisect_trt.text import number, told_apart
from tests.report import shown_results as made


def shown(result, folder=Path("out")):
    console = Console(file=io.StringIO(), width=80)
    print_summary(result, folder, console)
    return console.file.getvalue()


def words(result, folder=Path("out")):
    return " ".join(shown(result, folder).split())


def test_a_precision_fault_gives_node_cause_values_reproducer_and_cure():
    result = made.overflow()
    text = words(result)
    assert text.startswith("Precision fault: graph in fp16 on TensorRT for RTX 1.6.1")
    for part in (
        "n3 (Pow)",
        "reaches 1.2e6; fp16 ends at 65504",
        "y[1,4]: expected 1.25, got 0 (3 of 16 elements wrong)",
        "2 of 24 nodes, verified",
        str(Path("out/minimal.onnx")),
        "Keep 2 nodes in fp32 (n3, n4)",
        autocast_command(result, Path("out")),
        trtexec_cure_command(result, Path("out")),
    ):
        assert part in text


def test_a_large_result_fits_one_screen():
    nodes = [f"/encoder/block.{i}/layer.0/layer_norm/Pow" for i in range(40)]
    first = made.finding(nodes[0], repeats=tuple(nodes[1:]))
    result = made.faulty(first, *map(made.finding, nodes[1:9]), cure=made.cure(*nodes))
    lines = shown(result).splitlines()
    assert sum(max(1, -(-len(line) // 80)) for line in lines) <= 24
    assert "The report lists the nodes" in words(result)
    assert "39 other nodes" in words(result)


def test_long_paths_are_not_broken():
    folder = Path("a folder with spaces") / ("x" * 90)
    assert str(folder / "minimal.onnx") in shown(made.overflow(), folder)


def test_an_unsaved_result_names_no_path():
    text = shown(made.overflow(), None)
    assert "minimal.onnx" not in text
    assert "result.save(folder)" in text


def test_a_healthy_model_gives_its_error_tolerance_and_headroom():
    text = words(made.healthy())
    assert "y: relative error 0.0028; rounding predicts 0.0019" in text
    assert "atol=0.03, rtol=0.004" in text
    assert "fp16 ends at 65504" in text
    assert "Add_10_output_0 reaches 110" in text
    assert "Nothing is near" in words(made.healthy(precision="bf16"))


def test_a_tensor_kept_in_fp32_is_not_close_to_overflow():
    rows = made.tensors(4)
    assert "Past it" in words(made.healthy(tensors=rows))
    assert "Past it" not in words(made.healthy(tensors=(*rows[:3], replace(rows[3], dtype="float32"))))


@pytest.mark.parametrize("result", [made.healthy(), made.healthy(verdict="untested"), made.overflow()])
def test_the_verdict_line_says_that_tensorrt_was_not_run(result):
    lines = shown(replace(result, runtime=made.EMULATOR, fallback="No GPU is visible")).splitlines()
    assert "TensorRT was not run" in lines[0]
    assert "No GPU is visible" in lines[3]


@pytest.mark.parametrize(
    ("finding", "present", "absent"),
    [
        (made.miscompile(), "Send issue.md to NVIDIA, and attach reproducer.zip", "--include-data"),
        (made.miscompile(verified=False, reproducer=made.reproducer(failures=0)), "NOT verified", "Send"),
        (made.miscompile(reproducer=None, verified=False), "None was made", "minimal.onnx"),
        (made.miscompile(reproducer=made.reproducer(runs=10, failures=3)), "3 of 10 fresh runs", "NOT"),
        (made.miscompile(mismatch=None), "In the reproducer, y[1,4]: expected 1.25", "NOT"),
        (made.miscompile(seen="marked"), "only with tensors marked", "fusion"),
        (made.miscompile(reproducer=made.reproducer(references_agree=False)), "disagrees", "Send"),
        (made.miscompile(reproducer=made.reproducer(synthetic=False)), "--include-data", "attach"),
        (made.miscompile(reproducer=made.reproducer(minimal=False)), "may shrink further", "NOT"),
    ],
)
def test_a_reproducer_is_shown_for_what_it_is(finding, present, absent):
    text = words(made.faulty(finding))
    assert present in text
    assert absent not in text


def test_a_miscompile_behind_a_precision_fault_is_still_to_be_reported():
    text = words(made.faulty(made.finding(), made.miscompile(node="n9")))
    assert "Miscompile (wrong values) at n9" in text
    assert str(Path("out/finding-2/issue.md")) in text


def test_a_wrong_type_is_shown_beside_the_right_one():
    mismatch = replace(made.finding().mismatch, actual_dtype="int32", elements=())
    text = words(made.faulty(made.miscompile(cause="wrong_type", mismatch=mismatch)))
    assert "expected float32[2, 8], got int32[2, 8]" in text


def test_a_cure_can_be_a_marked_tensor():
    cure = Cure((), ("square",), 0.0, made.reproducer().model)
    assert "Mark square as an output" in words(made.faulty(made.miscompile(), cure=cure))


def test_a_stopped_run_says_so():
    assert "stopped early" in words(made.healthy(verdict="untested", stopped=True))


def test_names_stay_text():
    text = shown(made.overflow(made.AWKWARD, name=made.AWKWARD, notes=(made.AWKWARD,)))
    assert text.count(made.AWKWARD_SHOWN) >= 3
    assert text.replace("\n", "").isprintable()


def test_numbers_are_short_and_still_differ():
    values = (65504, 1.2e6, 0.0146, 2e-5, float("nan"), float("-inf"))
    assert [number(value) for value in values] == ["65504", "1.2e6", "0.0146", "2e-5", "NaN", "-inf"]
    assert told_apart(16777217, 16777216) == ("16777217", "16777216")

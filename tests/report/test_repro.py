import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.messages import steady_parts
from bisect_trt.report.bundle import write_bundle
from bisect_trt.report.script import repro_script
from bisect_trt.result import Tolerance
from bisect_trt.settings import Runtime
from tests.report.saved_results import (
    AWKWARD,
    CASES,
    MYELIN_ERROR,
    TENSORRT_10,
    WEAK,
    failure,
    finding,
    needs_rtx,
    negation,
    result_of,
)

FAKES = Path(__file__).with_name("repro_fakes")
TYPES = {"float32": "FLOAT", "bfloat16": "BF16", "int64": "INT64", "bool": "BOOL"}
NAN, INF = float("nan"), float("inf")


def write(folder, reproducer, verdict="miscompile", **changes):
    result = result_of(finding(reproducer, verdict), **changes)
    write_bundle(result, result.findings[0], folder, zipped=False)
    return folder / "repro.py"


def run(script, **environment):
    command = [sys.executable, script]
    return subprocess.run(command, cwd="/", env=os.environ | environment, capture_output=True, text=True)


def fake_environment(script, reproducer, fault):
    ((x, array),), (y,) = reproducer.inputs.items(), reproducer.expected
    spec = {"x": x, "y": y, "shape": array.shape, "type": TYPES[array.dtype.name], "fault": fault}
    return {"PYTHONPATH": str(FAKES), "FAKE_ENGINE": json.dumps({**spec, "folder": str(script.parent)})}


@pytest.fixture
def on_fake(tmp_path):
    def run_on_fake(reproducer, fault, verdict="miscompile", runtime=TENSORRT_10, **changes):
        script = write(tmp_path, reproducer, verdict, runtime=runtime, **changes)
        return run(script, **fake_environment(script, reproducer, fault))

    return run_on_fake


@pytest.fixture
def attempt(tmp_path, monkeypatch, capsys):
    """One attempt in this process, which is quicker: whether the outputs were right, and what it printed."""

    def attempt_on_fake(reproducer, fault):
        script = write(tmp_path, reproducer, runtime=TENSORRT_10)
        monkeypatch.setenv("FAKE_ENGINE", fake_environment(script, reproducer, fault)["FAKE_ENGINE"])
        monkeypatch.syspath_prepend(FAKES)
        for module in "tensorrt", "cuda", "cuda.bindings", "cuda.bindings.driver":
            # Setting it first has the fake removed afterwards.
            monkeypatch.setitem(sys.modules, module, None)
            monkeypatch.delitem(sys.modules, module)
        names = runpy.run_path(str(script))
        try:
            names["attempt"]()
        except SystemExit as stop:
            assert stop.code == names["WRONG_OUTPUT"]
            return False, capsys.readouterr().out
        return True, capsys.readouterr().out

    return attempt_on_fake


def exact(reproducer):
    return replace(reproducer, tolerances={"y": Tolerance(0, 0)})


def flags():
    reproducer = negation(dtype=np.int64, values=(0, 0))
    model = onnx.parser.parse_model('<opset_import: ["" : 17]> g (bool[2] x) => (bool[2] y) { y = Not(x) }')
    tensors = {"inputs": {"x": np.zeros(2, bool)}, "expected": {"y": np.ones(2, bool)}}
    return exact(replace(reproducer, model=model, **tensors))


@pytest.mark.parametrize(
    ("reproducer", "fault", "line"),
    [
        (negation(), -1.04, "at [0]: expected -1.0, actual -1.04"),
        (negation(), NAN, "expected -1.0, actual nan"),
        (negation(), -INF, "expected -1.0, actual -inf"),
        (negation(values=(INF, 1)), 5, "expected -inf, actual 5.0"),
        (negation(values=(0, 0)), "unwritten", "2 of 2 elements are wrong"),
        (negation(values=3), 0, "at []: expected -3.0, actual 0.0"),
        (negation(), "shape", "expected float32 (4,), actual float32 (1, 4)"),
        (negation(), "type", "expected float32 (4,), actual int64 (4,)"),
        (negation(dtype=ml_dtypes.bfloat16), 0, "expected -1.0, actual 0.0"),
        (exact(negation(values=(2**60,), dtype=np.int64)), 1 - 2**60, f"actual {1 - 2**60}"),
        (flags(), "unwritten", "expected True, actual 255"),
    ],
)
def test_wrong_outputs_are_printed(attempt, reproducer, fault, line):
    right, printed = attempt(reproducer, fault)
    assert not right
    assert line in printed


@pytest.mark.parametrize(
    ("reproducer", "fault"),
    [
        (negation(), -1.025),
        (negation(values=(NAN, INF)), 7),
        (negation(values=3), None),
        (negation(values=[[1, 2], [3, 4]]), None),
        (negation(), "data_dependent"),
        (negation(dtype=ml_dtypes.bfloat16), None),
        (negation(values=3, dtype=ml_dtypes.bfloat16), None),
        (flags(), None),
    ],
)
def test_right_outputs_pass(attempt, reproducer, fault):
    assert attempt(reproducer, fault)[0]


def test_the_fault_exits_1_and_names_stay_text(on_fake):
    reproducer = negation(AWKWARD, AWKWARD + "y", keep_fp32=(AWKWARD + "y_neg",))
    done = on_fake(reproducer, 0, settings=WEAK)
    assert done.returncode == 1
    assert "expected -1.0, actual 0.0" in done.stdout
    for setting in "flags 0", "set_flag('TF32')", "'FP16'", "'OBEY'", str(64 << 20), "level 5", "pin FLOAT":
        assert setting in done.stdout


def test_a_healthy_graph_in_its_place_exits_0(tmp_path):
    script = write(tmp_path / "fault", exact(negation()), runtime=Runtime("emulator"))
    healthy = negation("a", "b", [[1, 2, 3]])
    write(tmp_path / "healthy", healthy)
    for name in "minimal.onnx", "inputs.json", "expected.json":
        shutil.copy(tmp_path / "healthy" / name, script.parent)
    done = run(script, **fake_environment(script, healthy, -1.004))
    assert done.returncode == 0
    assert "network flags 2\ncall.clear_flag('TF32') level 3 pin None" in done.stdout


def test_a_fault_that_comes_and_goes_is_tried_again(on_fake):
    done = on_fake(negation(runs=10, failures=5), "second_time")
    assert done.returncode == 1
    assert "attempt 2" in done.stdout


@pytest.mark.parametrize(("runs", "failures", "attempts"), [(3, 3, 1), (10, 5, 15), (20, 1, 100), (3, 0, 10)])
def test_attempts_match_the_rate(runs, failures, attempts):
    script = repro_script(result_of(), "miscompile", negation(runs=runs, failures=failures))
    assert f"ATTEMPTS = {attempts} " in script


@pytest.mark.parametrize(
    ("verdict", "message", "facts", "fault", "status"),
    [
        ("miscompile", None, {}, "no_engine", 2),
        ("crash", "The process was ended by SIGTERM.", {"crash_code": "SIGTERM"}, "SIGTERM", 1),
        ("crash", "The process was ended by SIGTERM.", {"crash_code": "SIGTERM"}, "SIGKILL", 2),
        ("crash", "The process exited with status 3.", {}, "SIGTERM", 1),
        ("crash", "The process exited with status 3.", {}, "SIGKILL", 2),
        (
            "crash",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            {"crash_code": "CUDA_ERROR_ILLEGAL_ADDRESS"},
            "illegal_address",
            1,
        ),
        ("crash", "CUDA_ERROR_ILLEGAL_ADDRESS", {"crash_code": "CUDA_ERROR_ILLEGAL_ADDRESS"}, None, 0),
        ("hang", "No result within 1 s.", {"timeout": 1}, "hang", 1),
    ],
)
def test_only_the_same_kind_of_failure_exits_1(on_fake, verdict, message, facts, fault, status):
    assert on_fake(failure(message, **facts), fault, verdict).returncode == status


def test_no_tensorrt_exits_2(tmp_path):
    (tmp_path / "tensorrt_rtx.py").write_text("raise OSError('no such library')")
    done = run(write(tmp_path, negation()))
    assert (done.returncode, done.stdout) == (2, "Cannot start: no such library\n")


def test_what_moves_in_a_message_is_set_aside():
    message = (
        "Error Code 10: no kernel for {ForeignNode[a...b]} at 0x7f3a, tensor y_neg of 'w' in /src/a.cpp:12"
    )
    assert steady_parts(message, ["y"]) == ["Error Code", "no kernel for", "at", "tensor", "of", "in"]


@needs_rtx
def test_a_build_failure_needs_no_gpu(tmp_path):
    faulty = failure(
        MYELIN_ERROR.replace("2952", "17"),
        from_builder=True,
        model=onnx.load(CASES / "or_cast_build/graph.onnx"),
    )
    script = write(tmp_path, faulty, "build_failure")
    done = run(script, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "MyelinCheckException" in done.stdout

    other = negation().model
    onnx.save(other, tmp_path / "minimal.onnx")
    assert run(script).returncode == 0

    other.graph.node[0].op_type = "NoSuchOperator"
    onnx.save(other, tmp_path / "minimal.onnx")
    assert run(script).returncode == 2


@needs_rtx
def test_no_gpu_exits_2(tmp_path):
    assert run(write(tmp_path, negation()), CUDA_VISIBLE_DEVICES="").returncode == 2


@needs_rtx
def test_real_tensorrt_builds_with_a_shape_tensor_and_a_dynamic_input(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "g (float[N] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }"
    )
    reproducer = negation(model=model, inputs={"x": np.ones(4, np.float32), "shape": np.array([2, 2])})
    write(tmp_path, reproducer, settings=replace(WEAK, typing="strong", weak_precision=None))
    code = "import repro; repro.Allocator(); print(repro.build(repro.load('inputs.json')).nbytes)"
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()[-1]) > 0

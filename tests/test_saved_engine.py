"""A saved engine, which the real runner loads and executes on the strict fake of TensorRT, in a worker."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from bisect_trt import InputError, MachineError, Result, bisect
from bisect_trt.backends import choose
from bisect_trt.backends.tensorrt import TensorRTRunner
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.status import exit_status
from tests.backends.fake_tensorrt import PLAN, Driver, Machine, Tensor, make_tensorrt
from tests.planted import Planted

MODEL = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
g (float[batch,16] x) => (float[batch,16] y) {
    [square] s = Mul(x, x)
    [sum] t = Add(s, x)
    [flip] y = Neg(t)
}""")
FEEDS = {"x": np.random.default_rng(0).uniform(1, 2, (2, 16)).astype("f4")}


def right(x):
    return -(x * x + x)


def in_type(dtype):
    return lambda x: right(x.astype(dtype)).astype("f4")


def wrong(x):
    return -((x * x + x) * -2 + 7)


@dataclass
class Workshop:
    """Its saved engine computes `function`. What it builds anew is the emulator, with a fault at `node`."""

    function: Callable = right
    node: str | None = None
    # The least, best and greatest batch.
    batches: tuple = (2, 2, 2)
    output: str = "y"

    def start(self):
        shape = (self.batches[0] if self.batches[0] == self.batches[2] else -1, 16)
        machine = Machine([Tensor("x", shape)], [Tensor(self.output, shape)], compute=self.compute)
        machine.profiles = [{"x": tuple((batch, 16) for batch in self.batches)}]
        machine.inferred_shapes = {self.output: lambda shapes: shapes.get("x", shape)}
        sys.modules["tensorrt_rtx"] = make_tensorrt(machine, "tensorrt_rtx", "1.6.1.120")
        sys.modules["cuda.bindings.driver"] = Driver(machine)
        self.real = TensorRTRunner("tensorrt-rtx")
        self.builder = BackendRunner(Planted(self.node), runtime := self.real.start())
        return runtime

    def compute(self, data):
        return {self.output: self.function(np.frombuffer(data["x"], "f4").reshape(-1, 16))}

    def run(self, job):
        return (self.real if job.saved else self.builder).run(job)


@pytest.fixture
def judged(tmp_path, monkeypatch):
    def judged(workshop, inputs=FEEDS, precision=None, plan=PLAN, **options):
        monkeypatch.setattr(choose, "_runner", lambda options: workshop)
        (path := tmp_path / "model.engine").write_bytes(plan)
        return bisect(MODEL, inputs, precision, jobs=1, engine=path, progress=False, **options)

    return judged


def summary(result):
    return " ".join(str(result).split())


def test_a_right_engine_is_healthy_and_is_not_built_again(judged):
    result = judged(Workshop(node="sum"))
    assert (result.verdict, result.precision, result.rebuild) == ("healthy", "fp32", None)
    assert "in fp32 (the saved engine model.engine)" in summary(result)


def test_a_wrong_engine_stays_wrong_though_the_rebuild_is_right(judged, tmp_path):
    result = judged(Workshop(wrong), [FEEDS, FEEDS])
    assert (result.verdict, result.rebuild.verdict, exit_status(result)) == ("miscompile", "healthy", 1)
    assert "the difference lies in how the saved engine was built" in summary(result)
    assert Result.load(result.save(tmp_path / "out")).saved_engine == "model.engine"


def test_a_rebuild_with_the_same_fault_gives_the_reproducer(judged):
    result = judged(Workshop(wrong, "sum"))
    assert (result.findings[0].nodes, result.findings[0].verified) == (("sum",), True)
    assert "shows the same fault as the saved engine model.engine" in summary(result)


def test_an_engine_that_crashes_is_a_crash(judged, tmp_path):
    result = judged(Workshop(lambda x: os.kill(os.getpid(), signal.SIGSEGV)))
    assert (result.verdict, result.rebuild.verdict) == ("crash", "healthy")
    assert "SIGSEGV" in summary(result)
    assert Result.load(result.save(tmp_path / "out")).findings == result.findings


def test_an_engine_that_is_wrong_now_and_then_is_wrong(judged):
    calls = []

    def racing(x):
        calls.append(x)
        return wrong(x) if len(calls) == 3 else right(x)

    assert judged(Workshop(racing)).verdict == "miscompile"


def test_with_no_flag_the_precision_is_told_from_the_outputs(judged):
    workshop = Workshop(in_type("f2"))
    result = judged(workshop)
    assert (result.verdict, result.precision) == ("healthy", "fp16")
    assert "The engine is taken to be fp16" in summary(result)
    assert judged(workshop, precision="fp32").verdict == "miscompile"
    overflow = judged(workshop, {"x": FEEDS["x"] * 200})
    assert (overflow.verdict, overflow.findings[0].cause) == ("precision", "overflow")


def test_so_it_is_where_the_last_layer_is_fp32(judged):
    result = judged(Workshop(lambda x: -((x.astype("f2") ** 2).astype("f4") + x)))
    assert (result.verdict, result.precision) == ("healthy", "fp16")


def test_an_error_of_one_percent_is_not_excused_by_a_guess(judged):
    with pytest.raises(InputError, match="Say how it was built"):
        judged(Workshop(lambda x: right(x) * np.float32(1.01)))


def test_a_fault_at_the_end_of_the_range_is_found(judged):
    workshop = Workshop(lambda x: wrong(x) if len(x) == 8 else right(x), batches=(1, 4, 8))
    for inputs in FEEDS, None:
        result = judged(workshop, inputs)
        assert (result.verdict, result.samples, result.findings[0].shapes) == (
            "miscompile",
            1,
            {"x": (8, 16)},
        )


def test_a_right_engine_says_which_range_was_tested(judged):
    result = judged(Workshop(batches=(1, 4, 8)))
    assert (result.verdict, result.samples) == ("healthy", 1)
    assert "ends of its range: x from 1x16 to 8x16" in summary(result)


def test_made_up_inputs_have_the_shape_of_a_static_engine(judged):
    result = judged(Workshop(batches=(5, 5, 5)), None)
    assert (result.verdict, result.tensors[-1].shape) == ("healthy", (5, 16))


@pytest.mark.parametrize(
    ("workshop", "plan", "words"),
    [
        (Workshop(), b"text", "is not a TensorRT engine"),
        (Workshop(batches=(3, 4, 8)), PLAN, "the engine was built for"),
        (Workshop(output="z"), PLAN, "is of another model"),
    ],
)
def test_an_engine_that_does_not_fit_is_refused(judged, workshop, plan, words):
    with pytest.raises(InputError, match=words):
        judged(workshop, plan=plan)


def test_with_no_tensorrt_there_is_no_verdict(judged):
    with pytest.raises(MachineError, match="cannot be run"):
        judged(None)

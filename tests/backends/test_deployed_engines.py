"""Engines as users run them, on the strict fake: for a range of shapes, again and again, and from a file."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bisect_trt.backends.protocol import Job
from bisect_trt.backends.tensorrt import caches, execute
from bisect_trt.errors import InputError
from bisect_trt.graph.load import load_model
from bisect_trt.graph.other_inputs import inputs_to_vary
from bisect_trt.races import AFTER_OTHER_INPUTS, FALLBACK, SPECIALISED
from bisect_trt.settings import Settings, ShapeRange
from tests.backends import running_fake
from tests.backends.fake_tensorrt import PLAN, Tensor
from tests.graph.models import parse

RTX, TEN = "1.6.1.120", "10.16.1.11"
RANGE = Settings(profile=(ShapeRange("x", (1,), (4,), (8,)),))


def job(*lengths, settings=RANGE, **options):
    first, *more = ({"x": np.arange(1, length + 1, dtype=np.float32)} for length in lengths)
    return Job(b"", "/weights", first, settings, more_feeds=tuple(more), **options)


@pytest.fixture
def dynamic(machine):
    machine.inputs, machine.outputs = [Tensor("x", (-1,))], [Tensor("y", (-1,))]
    machine.inferred_shapes = {"y": lambda shapes: shapes["x"]}
    return machine


def results(run):
    return [(each.condition, each.outputs["y"].tolist()) for each in run.executions]


@pytest.mark.parametrize("version", [TEN, "11.4.0.106", RTX])
def test_one_engine_serves_every_shape_of_its_profile(start, dynamic, version):
    run = start(version).run(job(2, 8, 1))
    assert dynamic.profiles == [{"x": ((1,), (4,), (8,))}]
    assert [each.outputs["y"].tolist() for each in (run, *run.more)] == [[1, 2], [*range(1, 9)], [1]]


@pytest.mark.parametrize("reuse_caches", [True, False])
def test_both_kinds_of_kernels_run_at_each_shape(start, dynamic, reuse_caches):
    dynamic.compute = lambda data: {"y": np.frombuffer(data["x"], np.float32) * (dynamic.strategy == "EAGER")}
    run = start(RTX).run(job(2, 1, reuse_caches=reuse_caches))
    assert results(run) == [(SPECIALISED, [1, 2]), (FALLBACK, [0, 0])]
    assert results(run.more[0]) == [(SPECIALISED, [1]), (FALLBACK, [0])]


def test_all_profiles_share_one_timing_cache(start, dynamic, tmp_path):
    runner = start(TEN)
    for settings in RANGE, Settings():
        runner.run(replace(job(2, settings=settings), folder=str(tmp_path)))
    assert dynamic.loaded_caches == [b"", b"+"] and caches.newest(str(tmp_path), RANGE) == b"++"


def test_tf32_is_forced_off_in_just_the_builds_that_lack_it(start, dynamic):
    runner, seen = start(RTX), []
    for tf32 in False, True, False:
        runner.run(job(2, settings=Settings(tf32=tf32)))
        seen.append(dynamic.tf32_override)
    assert seen == ["0", None, "0"]


@pytest.mark.parametrize("version", [TEN, RTX])
@pytest.mark.parametrize("kind", ["small", "large", "data-dependent", "verification"])
def test_state_that_one_call_leaves_shows_in_the_next(start, dynamic, monkeypatch, version, kind):
    def keeps_the_largest(data):
        kept = dynamic.scratch[:8].view(np.float32)
        kept[:] = np.maximum(kept, np.frombuffer(data["x"], np.float32))
        return {"y": kept.copy()}

    dynamic.compute = keeps_the_largest
    if kind == "large":
        monkeypatch.setattr(execute, "_SMALL_OUTPUT_BYTES", 0)
    if kind == "data-dependent":
        dynamic.inferred_shapes = {}
    run = start(version).run(job(2, settings=Settings(), varied=("x",), reuse_caches=kind != "verification"))
    assert results(run) == [("", [1, 2]), (AFTER_OTHER_INPUTS, [4, 2])]


def test_a_failure_on_our_own_inputs_is_not_held_against_the_engine(start, dynamic):
    def fails_next(data):
        dynamic.poisoned_by = "execute"
        return {"y": np.frombuffer(data["x"], np.float32)}

    dynamic.compute = fails_next
    run = start(TEN).run(job(2, varied=("x",), reuse_caches=False))
    assert (run.failure, results(run), run.ends_process) == (None, [("", [1, 2])], True)


@pytest.mark.parametrize(
    ("body", "varied"),
    [
        ("y = Gather(x, i)", ("x", "i")),
        ("y = Reshape(x, i)", ("x",)),
        ("y = GatherND(x, i)", ("x",)),
        ("j = Add(i, i)  y = Gather(x, j)", ("x",)),
        ("j = Cast<to=7>(x)  y = Gather(x, j)", ("i",)),
        ("j = ArgMax(x)  y = Gather(x, j)", ("x", "i")),
        ("s = Shape(x)  y = Reshape(x, s)", ("x", "i")),
        ("j = Div(i, i)  y = Cast<to=1>(j)", ("x",)),
    ],
)
def test_no_input_that_decides_a_size_or_a_place_is_varied(body, varied):
    graph = load_model(parse(f"(float[2,2] x, int64[2] i) => (float[] y) {{ {body} }}")).graph
    assert inputs_to_vary(graph) == varied


@pytest.fixture
def run_saved(start, dynamic, tmp_path):
    def run(content, *lengths, **options):
        if content is not None:
            (tmp_path / "a.engine").write_bytes(content)
        saved = job(*lengths, settings=Settings(), saved=str(tmp_path / "a.engine"))
        return start(TEN).run(replace(saved, **options))

    dynamic.profiles = [{"x": ((1,), (2,), (2,))}, {"x": ((3,), (4,), (8,))}]
    return run


@pytest.mark.parametrize("header", [b"", b"\2\0\0\0{}"])
def test_a_saved_engine_runs_in_its_own_types_under_the_profile_that_fits(run_saved, dynamic, header):
    dynamic.inputs[0].type = dynamic.outputs[0].type = "HALF"
    run = run_saved(header + PLAN, 2, 3)
    assert [each.outputs["y"].tolist() for each in (run, *run.more)] == [[1, 2], [1, 2, 3]]
    assert run.outputs["y"].dtype == np.float16


def test_a_saved_engine_tells_the_shapes_of_all_its_inputs(run_saved, dynamic):
    dynamic.inputs.append(Tensor("fixed", (5,)))
    expected = (ShapeRange("x", (1,), (2,), (2,)), ShapeRange("fixed", (5,), (5,), (5,)))
    assert run_saved(PLAN, 1, execute=False).profile == expected


@pytest.mark.parametrize(
    ("content", "feeds", "message"),
    [
        (None, {}, "Cannot read the engine"),
        (b"", {}, "is not a TensorRT engine"),
        (b"\x08\x09 an ONNX model", {}, "is not a TensorRT engine"),
        (b"ftrt of another version", {}, "TensorRT 10.16.1.11 cannot load .* version and the kind of GPU"),
        (PLAN, {"z": np.ones(2)}, "needs the input 'x'"),
        (PLAN, {"x": np.ones((2, 2))}, r"has the shape \(2, 2\)"),
        (PLAN, {"x": np.ones(9)}, r"has the shape \[9\], and the engine was built for \[1\] to \[2\]"),
        (PLAN, {"x": np.array([2**40])}, "takes 'x' as int32, which cannot hold"),
    ],
)
def test_a_saved_engine_that_cannot_be_run_is_bad_input(run_saved, dynamic, content, feeds, message):
    dynamic.inputs[0].type = "INT32"
    with pytest.raises(InputError, match=message):
        run_saved(content, 1, feeds=feeds)


def test_polygraphy_runs_a_weakly_typed_engine_on_the_fake(tmp_path):
    """So the fake accepts what NVIDIA's own code does."""
    pytest.importorskip("polygraphy")
    model = parse("(float[n,2] x) => (float[n,2] y) { t = Neg(x)  y = Add(t, t) }")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    command = [sys.executable, "-m", "tests.backends.polygraphy_on_fake", tmp_path / "m.onnx"]
    environment = running_fake.install(tmp_path / "site", TEN)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "strongly typed": False,
        "flags": ["FP16", "OBEY_PRECISION_CONSTRAINTS"],
        "precisions": ["FLOAT", None],
        "outputs": [[[-2, -2]] * 3, [[-2, -2]]],
    }

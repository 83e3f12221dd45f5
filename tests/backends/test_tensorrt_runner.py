"""The runner against a strict fake of each version."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from bisect_trt import races
from bisect_trt.backends.protocol import Failure, Job, Layer
from bisect_trt.backends.tensorrt import (
    caches,
    execute,
    inspector,
    installed,
    supports_weak_typing,
)
from bisect_trt.errors import GpuMemoryError, InputError, MachineError, NoGpuError
from bisect_trt.settings import Runtime, Settings
from tests.backends.fake_tensorrt import DataType, Node, Status, Tensor

VERSIONS = ["10.0.1", "10.16.1.11", "11.4.0.106", "1.4.0.76", "1.6.1.120"]
X = np.array([1, 2], np.float32)
WEAK_BF16 = Settings(typing="weak", weak_precision="bf16")


def job(settings=None, feeds=None, **options):
    return Job(b"", "/weights", feeds or {"x": X}, settings or Settings(), **options)


def test_importing_loads_nothing_heavy():
    code = "import sys, bisect_trt.cli, bisect_trt.backends.choose as c; c.installed(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "onnx", "tensorrt", "tensorrt_rtx", "cuda.bindings"} & set(modules.split())


def test_installed_prefers_tensorrt(install):
    install("1.6.1.120")
    install("11.4.0.106")
    assert installed() == ["tensorrt", "tensorrt-rtx"]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_starts_runs_and_frees(install, machine, version):
    runner = install(version, device=1)
    runtime = runner.start()
    assert runtime == Runtime(runner.name, version, "Fake GPU 1", "9.0", runtime.driver, "12.8")
    assert supports_weak_typing(runtime) == version.startswith("10.")
    machine.warnings["build"] = "Unused Input: u"
    with ThreadPoolExecutor(1) as other_thread:
        machine.threads_with_context.clear()
        run = other_thread.submit(runner.run, job()).result()
    assert run.outputs["y"].tolist() == [1, 2]
    assert (run.failure, run.log) == (None, "[W] Unused Input: u")
    assert machine.network._strong and "TF32" not in machine.config._flags
    assert machine.model_path.endswith("model.onnx") and "weights" in machine.model_path
    assert not machine.blocks and not machine.engines


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (Status.CUDA_ERROR_NO_DEVICE, NoGpuError),
        (Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, MachineError),
        (Status.CUDA_ERROR_OUT_OF_MEMORY, GpuMemoryError),
    ],
)
def test_cuda_does_not_start(start, machine, status, error):
    machine.init_status = status
    with pytest.raises(MachineError, match=status.name) as caught:
        start()
    assert caught.type is error


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("10.0.1", {"device": 2}, "no GPU 2.*0 to 1"),
        ("10.0.1", {"plugins": ("missing.so",)}, "plugin missing.so does not load"),
        ("8.6.1", {}, "too old"),
    ],
)
def test_a_bad_setup_is_not_mistaken_for_no_gpu(install, version, options, message):
    with pytest.raises(MachineError, match=message) as caught:
        install(version, **options).start()
    assert caught.type is MachineError


def test_missing_packages(install, monkeypatch):
    runner = install()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(MachineError, match="pip install cuda-bindings"):
        runner.start()
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(NoGpuError, match="not installed"):
        runner.start()


def test_a_broken_install_matters_only_with_a_gpu(install, machine, monkeypatch, tmp_path):
    runner = install()
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10 not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(MachineError, match="does not load: libnvinfer"):
        runner.start()
    machine.init_status = Status.CUDA_ERROR_NO_DEVICE
    with pytest.raises(NoGpuError):
        runner.start()


@pytest.mark.parametrize(("message", "error"), [("no sm", MachineError), ("out of memory", GpuMemoryError)])
def test_the_builder_does_not_start(start, machine, message, error):
    machine.failures["start"] = message
    with pytest.raises(error, match=f"does not start: {message}"):
        start()


def test_builder_options(start, machine):
    start().run(job(Settings(tf32=True, optimization_level=0, workspace_mib=3), retimed=True))
    config = machine.config
    assert (config._flags, config.builder_optimization_level, config._workspace) == ({"TF32"}, 0, 3 << 20)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_weak_typing_sets_one_flag(start, machine, precision):
    start("10.0.1").run(job(Settings(typing="weak", weak_precision=precision), retimed=True))
    assert not machine.network._strong
    assert machine.config._flags == {precision.upper()}


def test_weak_typing_keeps_only_float_layers_of_the_named_nodes(start, machine):
    real, flag, index = Tensor("f"), Tensor("b", type="BOOL"), Tensor("i", type="INT64")
    machine.nodes = [
        Node("[ONNX Layer: a[0]]", [real], [index, real]),
        Node("[ONNX Layer: a[0]]", [real], [flag]),
        Node("[ONNX Layer: a[0]]", [index], [index]),
        Node("[ONNX Layer: a[0]]", [real], [index], type="SHAPE"),
        Node("[ONNX Layer: a[0]]", [], [Tensor("scales", is_shape=True)]),
        Node("[ONNX Layer: a[0]_1]", [real], [real]),
    ]
    start().run(job(WEAK_BF16, keep_fp32=("a[0]",), retimed=True))
    assert machine.config._flags == {"BF16", "OBEY_PRECISION_CONSTRAINTS"}
    assert [node.precision for node in machine.nodes] == [DataType.FLOAT] * 2 + [None] * 4
    assert [node.output_types for node in machine.nodes] == [{1: DataType.FLOAT}] + [{}] * 5


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_weak_typing_is_refused_where_it_is_gone(start, version):
    with pytest.raises(InputError, match="Only TensorRT 10"):
        start(version).run(job(WEAK_BF16))


def test_bf16_needs_ampere(start, machine):
    machine.compute_capability = (7, 5)
    runner = start()
    assert runner.run(job()).failure is None
    with pytest.raises(MachineError, match="bf16 needs"):
        runner.run(job(WEAK_BF16))
    machine.nodes = [Node("", [], [Tensor("cast", type="BF16")])]
    with pytest.raises(MachineError, match="bf16 needs"):
        runner.run(job())


@pytest.mark.parametrize(
    ("type_name", "dtype"),
    [
        ("HALF", np.float16),
        ("BF16", ml_dtypes.bfloat16),
        ("INT4", ml_dtypes.int4),
        ("INT8", np.int8),
        ("UINT8", np.uint8),
        ("INT32", np.int32),
        ("INT64", np.int64),
        ("BOOL", np.bool_),
    ],
)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 1)])
def test_types_and_shapes_come_back_unchanged(start, machine, type_name, dtype, shape):
    machine.inputs, machine.outputs = [Tensor("é", shape, type_name)], [Tensor("出", shape, type_name)]
    feed = np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)
    output = start().run(job(feeds={"é": feed})).outputs["出"]
    assert (output.dtype, output.shape, output.tolist()) == (feed.dtype, shape, feed.tolist())


def test_a_strided_double_that_is_also_an_output(start, machine):
    machine.inputs, machine.outputs = [Tensor("__x", (2, 3))], [Tensor("x", (2, 3))]
    feed = np.arange(6.0).reshape(3, 2).T
    output = start().run(job(feeds={"x": feed})).outputs["x"]
    assert (output.dtype, output.tolist()) == (np.float32, feed.tolist())


@pytest.mark.parametrize(("feeds", "message"), [({"z": X}, "needs the input 'x'"), ({"x": X[:1]}, "shape")])
def test_wrong_feeds_are_not_findings(start, feeds, message):
    with pytest.raises(InputError, match=message):
        start().run(job(feeds=feeds))


def test_what_the_engine_never_wrote_stands_out(start, machine):
    machine.outputs = [Tensor("y"), Tensor("b", type="BOOL"), Tensor("host", type="INT32", on_host=True)]
    machine.compute = lambda data: {"b": np.array([True]), "host": np.array([5], np.int32)}
    outputs = start().run(job()).outputs
    assert np.isnan(outputs["y"]).all()
    assert (outputs["b"].dtype, outputs["b"].tolist()) == (np.uint8, [1, 255])
    assert outputs["host"].tolist() == [5, -1]


def test_many_outputs_share_one_allocation(start, machine):
    machine.outputs = [Tensor(f"y{index}") for index in range(200)]
    outputs = start().run(job()).outputs
    assert [output.tolist() for output in outputs.values()] == [[1, 2]] * 200
    assert machine.allocations == 2


def test_dynamic_and_shape_tensor_inputs(start, machine):
    machine.inputs = [Tensor("x", (-1,)), Tensor("s", type="INT64", is_shape=True, on_host=True)]
    machine.outputs, machine.inferred_shapes = [Tensor("y", (-1, -1))], {"y": (2, 1)}
    runner, reshape = start(), job(feeds={"x": X, "s": np.array([2, 1])})
    assert runner.run(reshape).outputs["y"].tolist() == [[1], [2]]
    machine.inferred_shapes = {"y": None}
    assert runner.run(reshape).failure == Failure("crash", "TensorRT could not work out the shape of 'y'")


@pytest.mark.parametrize("found", [[[0, 2, 5]], [[]]])
def test_data_dependent_outputs(start, machine, found):
    machine.outputs = [Tensor("y", (1, -1), "INT64")]
    machine.compute = lambda data: {"y": np.array(found, np.int64)}
    assert start().run(job()).outputs["y"].tolist() == found
    assert not machine.blocks


@pytest.mark.parametrize("step", ["parse", "build", "deserialize", "context", "execute"])
def test_failures_carry_the_reason_and_do_not_outlast_the_job(start, machine, step):
    runner = start("1.6.1.120")
    machine.failures[step] = "the reason"
    run = runner.run(job())
    assert run.failure == Failure("crash" if step == "execute" else "build_failure", "the reason")
    assert run.log == "[E] the reason"
    assert not machine.blocks and not machine.engines
    machine.failures.clear()
    run = runner.run(job())
    assert (run.failure, run.log) == (None, "")


@pytest.mark.parametrize(("step", "failures"), [("execute", {}), ("build", {"build": "no implementation"})])
def test_a_ruined_context_is_a_crash(start, machine, step, failures):
    machine.poisoned_by, machine.failures = step, failures
    failure = start().run(job()).failure
    assert (failure.verdict, failure.message.splitlines()[0]) == ("crash", "CUDA_ERROR_ILLEGAL_ADDRESS")


@pytest.mark.parametrize(
    ("step", "error", "warning"),
    [
        (
            "build",
            "Could not find any implementation for node a",
            "Requested amount of GPU memory (8 bytes) could not be allocated.",
        ),
        ("deserialize", "Error Code 2: OutOfMemory (Requested size was 8 bytes.)", ""),
        ("context", "Error Code 1: Cuda Runtime (out of memory)", ""),
        ("execute", "Error Code 1: Myelin (CUDA error 2 for 8-byte allocation)", ""),
    ],
)
def test_tensorrt_runs_out_of_memory(start, machine, step, error, warning):
    machine.failures[step], machine.warnings[step] = error, warning
    with pytest.raises(GpuMemoryError, match="Fake GPU 0 ran out of memory"):
        start().run(job())


@pytest.mark.parametrize(
    "warning",
    [
        "Skipping tactic 3 due to insufficient memory on requested size of 9385 detected for tactic 0x04.",
        "Tactic Device request: 9385MB Available: 7649MB. Device memory is insufficient to use tactic.",
    ],
)
@pytest.mark.parametrize("error", ["Could not find any implementation for node a", "Assertion n > 0 failed"])
def test_a_tactic_too_large_to_try_hides_no_failure(start, machine, warning, error):
    machine.failures["build"], machine.warnings["build"] = error, warning
    assert start().run(job()).failure == Failure("build_failure", error)


def test_too_little_workspace_is_no_finding(start, machine):
    machine.failures["build"] = "Could not find any implementation for node a due to insufficient workspace."
    runner, limited = start(), Settings(workspace_mib=4)
    with pytest.raises(InputError, match="--workspace of more than 4 MiB"):
        runner.run(job(limited, thorough=True))
    with pytest.raises(GpuMemoryError, match="insufficient workspace"):
        runner.run(job(thorough=True))
    # An engine of our own making, such as one with every tensor marked, does not end the run.
    assert runner.run(job(limited)).failure.verdict == "build_failure"


@pytest.mark.parametrize("shape", [(1024,), (-1,)])
def test_an_output_does_not_fit(start, machine, shape):
    machine.capacity, machine.outputs = 4096, [Tensor("y", shape)]
    machine.compute = lambda data: {"y": np.zeros(1024, np.float32)}
    with pytest.raises(GpuMemoryError) as caught:
        start().run(job())
    assert "CUDA_ERROR_OUT_OF_MEMORY" in str(caught.value)
    assert not machine.blocks and not machine.engines


@pytest.mark.parametrize("step", ["build", "deserialize"])
def test_a_refused_gpu_is_not_a_finding(start, machine, step):
    machine.failures[step] = "The engine cannot run on this GPU, which has compute capability 9.0.\nSorry."
    with pytest.raises(MachineError, match=r"1\.7\.1 cannot use Fake GPU 0.*9\.0\. Sorry"):
        start("1.7.1").run(job())


@pytest.mark.parametrize("version", ["11.4.0.106", "1.6.1.120"])
def test_a_cache_is_used_only_on_request(start, machine, version):
    runner = start(version)
    for reuse in (True, True, False, True):
        runner.run(job(reuse_caches=reuse, retimed=not reuse))
    assert machine.loaded_caches == [b"", b"+", b"++"]


def test_a_large_engines_cache_lives_on_only_as_a_file(start, machine, monkeypatch, tmp_path):
    monkeypatch.setattr(execute, "_SMALL_ENGINE_BYTES", 0)
    monkeypatch.setattr(caches, "_SHARING_SECONDS", 0)
    runner = start("1.6.1.120")
    for folder in (tmp_path, tmp_path, tmp_path / "gone"):
        runner.run(replace(job(), folder=str(folder)))
    assert machine.loaded_caches == [b"", b"+", b""]


def test_a_large_cache_is_not_kept_for_the_next_call(start, machine, monkeypatch, tmp_path):
    monkeypatch.setattr(caches, "_MOST_BYTES_KEPT", 1)
    monkeypatch.setattr(caches, "_SHARING_SECONDS", 0)
    runner = start("1.6.1.120")
    for name in "abc":
        (tmp_path / name).mkdir()
        runner.run(replace(job(), folder=str(tmp_path / name)))
    assert machine.loaded_caches == [b"", b"+", b""]


def test_a_slow_jobs_cache_reaches_other_workers_once(start, machine, monkeypatch, tmp_path):
    one, other = start("1.6.1.120"), start("1.6.1.120")
    shared = replace(job(), folder=str(tmp_path))
    monkeypatch.setattr(caches, "_SHARING_SECONDS", 3600)
    one.run(shared)
    assert not list(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(caches, "_SHARING_SECONDS", 0)
        patch.setattr(caches.os, "getpid", lambda: 0)
        one.run(shared)
    for settings in (Settings(tf32=True), Settings(), Settings()):
        other.run(replace(shared, settings=settings))
    assert machine.loaded_caches == [b"", b"+", b"", b"++", b"+++"]


@pytest.mark.parametrize(
    ("options", "wrong_at", "is_seen"),
    [
        ({}, 60, True),
        ({}, 300, False),
        ({"thorough": True}, 300, True),
        ({"reuse_caches": False}, 2, False),
    ],
)
def test_a_race_is_looked_for_in_many_executions(start, machine, monkeypatch, options, wrong_at, is_seen):
    monkeypatch.setattr(races.time, "perf_counter", lambda: 0.0)
    executions = itertools.count(1)
    machine.compute = lambda _: {"y": X * (next(executions) != wrong_at)}
    run = start("1.6.1.120").run(job(**options))
    assert [each.outputs["y"].tolist() for each in run.executions] == [[1, 2]] + [[0, 0]] * is_seen


@pytest.mark.parametrize(("options", "expected"), [({}, 4), ({"thorough": True}, 24)])
def test_a_stalled_gpu_still_gets_several_executions(start, machine, monkeypatch, options, expected):
    executions = []
    monkeypatch.setattr(races.time, "perf_counter", lambda: float(len(executions)))
    machine.compute = lambda _: executions.append(1) or {"y": X}
    start("1.6.1.120").run(job(**options))
    assert len(executions) == expected


def test_the_builders_failure_needs_no_execution(start, machine):
    runner = start("1.6.1.120")
    machine.failures["deserialize"] = "Error 1: no kernel"
    assert not runner.run(job()).failure.is_from_builder
    assert not runner.run(job(execute=False)).failure
    machine.failures["build"] = "Error 10: no tactic"
    assert runner.run(job(execute=False)).failure.is_from_builder


@pytest.mark.parametrize("version", VERSIONS)
def test_inspection(start, machine, monkeypatch, version):
    monkeypatch.setattr(inspector, "DEBUG_TENSOR_LIMIT", 20)
    machine.debug_tensors = {"first": X, "large": np.zeros(4, np.float32), "last": -X}
    machine.inspector_text = '{"Layers": [{"Name": "k", "Metadata": "[ONNX Layer: a]", "Outputs": ["y"]}]}'
    runner = start(version)
    run = runner.run(job(inspect=True))
    assert run.layers == (Layer("k", ("a",), ("y",)),)
    seen = {name: array.tolist() for name, array in run.debug_tensors.items()}
    assert seen == ({} if version == "10.0.1" else {"first": [1, 2], "last": [-1, -2]})
    plain = runner.run(job())
    assert not plain.layers and not plain.debug_tensors

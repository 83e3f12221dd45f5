"""The real library: builds with TensorRT for RTX, which need no GPU, and runs, which do."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.backends.protocol import Job
from bisect_trt.backends.tensorrt import TensorRTRunner, inspector, installed
from bisect_trt.backends.tensorrt.build import build_error, build_plan
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.library import Library, import_tensorrt
from bisect_trt.errors import InputError, MachineError, NoGpuError
from bisect_trt.settings import Settings, ShapeRange

needs_rtx = pytest.mark.skipif("tensorrt-rtx" not in installed(), reason="tensorrt-rtx is not installed")
X = np.array([-1, 2, -3, 4], np.float32)
RELU = "(float[4] x) => (float[4] y) { y = Relu(x) }"
TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "int8": np.int8,
    "uint8": np.uint8,
    "int32": np.int32,
    "int64": np.int64,
    "bool": np.bool_,
}
BITS = np.array([0, 1, 1, 0])
# A graph, its feeds and its outputs.
CASES = {
    **{
        name: (
            f"({name}[4] a, float[4] b) => (float[4] c, {name}[4] d)"
            f"{{ c = Cast<to=1>(a) d = Cast<to={getattr(onnx.TensorProto, name.upper())}>(b) }}",
            {"a": BITS.astype(dtype), "b": (1 - BITS).astype(np.float32)},
            {"c": BITS.astype(np.float32), "d": (1 - BITS).astype(dtype)},
        )
        for name, dtype in TYPES.items()
    },
    "double": ("(double[4] x) => (double[4] y) { y = Neg(x) }", {"x": X.astype(np.float64)}, {"y": -X}),
    "scalar": ("(float x) => (float y) { y = Neg(x) }", {"x": X[0]}, {"y": -X[0]}),
    "empty": (
        "(float[0] e, float[4] x) => (float[0] n, float[4] y) { n = Neg(e) y = Concat<axis=0>(e, x) }",
        {"e": X[:0], "x": X},
        {"n": X[:0], "y": X},
    ),
    "dynamic": ("(float[n] x) => (float[n] y) { y = Neg(x) }", {"x": X}, {"y": -X}),
    "shape_tensor": (
        "(float[4] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }",
        {"x": X, "s": np.array([2, 2], np.int64)},
        {"y": X.reshape(2, 2)},
    ),
    "shape_output": ("(float[4] x) => (int64[1] s) { s = Shape(x) }", {"x": X}, {"s": np.int64([4])}),
    "unused_and_passed_through": (
        "(float[n] x, float[4] unused) => (float[n] x, float[n] y) { y = Neg(x) }",
        {"x": X, "unused": X},
        {"x": X, "y": -X},
    ),
    "non_ascii": ('(float[4] "é") => (float[4] "出") { "出" = Neg("é") }', {"é": X}, {"出": -X}),
}


def model(text):
    parsed = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {text}')
    for node in parsed.graph.node:
        node.name = f"node_{node.output[0]}"
    return parsed


def serialized(text):
    return model(text).SerializeToString()


def supported_case(case, backend):
    if case == "int8" and import_tensorrt(backend).__version__.startswith("1.4."):
        pytest.skip("TensorRT for RTX 1.4 does not build this graph with an int8 input")
    return CASES[case]


def with_external_weights(folder):
    adds = model("(float[4] x) => (float[4] y) { y = Add(x, w) }")
    adds.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(adds, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return (folder / "m.onnx").read_bytes()


@needs_rtx
@pytest.mark.parametrize("case", CASES)
def test_builds(case):
    text, feeds, _ = supported_case(case, "tensorrt-rtx")
    assert build_error(serialized(text), feeds=feeds) is None


@needs_rtx
def test_builds_with_every_option():
    library = Library("tensorrt-rtx", import_tensorrt("tensorrt-rtx"))
    settings = Settings(tf32=True, optimization_level=1, workspace_mib=64)
    assert build_plan(library, Job(serialized(RELU), ".", {}, settings, inspect=True), Caches()).nbytes


@needs_rtx
def test_external_data_is_found_in_the_folder(tmp_path):
    data = with_external_weights(tmp_path)
    assert build_error(data, str(tmp_path)) is None
    assert build_error(data, str(tmp_path / "elsewhere"))


@needs_rtx
def test_errors_give_the_reason():
    assert "node_y and operator: Nope" in build_error(serialized(RELU.replace("Relu", "Nope")))
    assert "deserialize" in build_error(b"not a model").lower()
    impossible = {"x": X, "s": np.array([3, 3])}
    assert "reshape" in build_error(serialized(CASES["shape_tensor"][0]), feeds=impossible).lower()


@needs_rtx
def test_weak_typing_is_refused():
    with pytest.raises(InputError, match="Only TensorRT 10"):
        build_error(serialized(RELU), settings=Settings(typing="weak", weak_precision="fp16"))


@needs_rtx
def test_plugins_that_register_themselves_or_wait_to_be_asked(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    monkeypatch.chdir(tmp_path)
    for name, function in [("plain.so", "unrelated"), ("broken.so", "getCreators")]:
        source = f"void *{function}(void) {{ return 0; }}"
        subprocess.run(["cc", "-shared", "-o", name, "-xc", "-"], input=source, text=True, check=True)
    with pytest.raises(MachineError, match=r"plugin broken\.so does not load: .+"):
        Library("tensorrt-rtx", import_tensorrt("tensorrt-rtx"), ("plain.so", "broken.so"))


@pytest.fixture(scope="module")
def runner():
    runner = TensorRTRunner(next(iter(installed()), "tensorrt"))
    try:
        runtime = runner.start()
    except NoGpuError as error:
        pytest.skip(str(error))
    assert all(vars(runtime).values()), runtime
    return runner


def succeed(runner, data, feeds, folder=".", **options):
    run = runner.run(Job(data, str(folder), feeds, Settings(), **options))
    assert run.failure is None, run.log
    return run


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_runs(runner, case):
    text, feeds, expected = supported_case(case, runner.name)
    outputs = succeed(runner, serialized(text), feeds).outputs
    assert {name: (array.dtype, array.shape, array.tolist()) for name, array in outputs.items()} == {
        name: (array.dtype, array.shape, array.tolist()) for name, array in expected.items()
    }


@pytest.mark.gpu
@pytest.mark.parametrize("reuse_caches", [True, False])
def test_runs_with_external_data(runner, tmp_path, reuse_caches):
    run = succeed(runner, with_external_weights(tmp_path), {"x": X}, tmp_path, reuse_caches=reuse_caches)
    assert run.outputs["y"].tolist() == (2 * X).tolist()
    assert "[E]" not in run.log


@pytest.mark.gpu
def test_inspection(runner, monkeypatch):
    parse_layers = inspector.parse_layers

    def print_and_parse(text):
        print(text)  # pytest shows it if the test fails.
        return parse_layers(text)

    monkeypatch.setattr(inspector, "parse_layers", print_and_parse)
    text = "(float[64, 64] x) => (float[64, 64] y) { a = MatMul(x, x) b = Softmax(a) y = MatMul(x, b) }"
    x = np.random.default_rng(0).random((64, 64), np.float32)
    run = succeed(runner, serialized(text), {"x": x}, inspect=True)
    print(run.log, {name: (array.dtype, array.shape) for name, array in run.debug_tensors.items()})
    assert {"node_a", "node_b", "node_y"} <= {node for layer in run.layers for node in layer.nodes}
    written = {name for layer in run.layers for name in layer.outputs}
    assert "y" in written
    trt = import_tensorrt(runner.name)
    if hasattr(trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"):
        assert written & set(run.debug_tensors)
        products = [array.reshape(x.shape) for array in run.debug_tensors.values() if array.size == x.size]
        # Softmax may work in place, and the engine may report the product only after that.
        weights = np.exp(x @ x) / np.exp(x @ x).sum(1, keepdims=True)
        print([product[0, :3] for product in products], (x @ x)[0, :3], weights[0, :3])
        assert any(
            np.allclose(product, wanted, rtol=1e-3) for product in products for wanted in (x @ x, weights)
        )


PRODUCT = "(float[n, 256] x, float[256, 256] w) => (float[n, 256] y) { y = MatMul(x, w) }"
RANGE = (ShapeRange("x", (1, 256), (128, 256), (512, 256)),)


def product_feeds(rows):
    random = np.random.default_rng(rows)
    return {name: random.standard_normal((n, 256), np.float32) for name, n in (("x", rows), ("w", 256))}


def product_error(run, feeds):
    right = feeds["x"].astype(float) @ feeds["w"]
    return np.linalg.norm(run.outputs["y"] - right) / np.linalg.norm(right)


@pytest.mark.gpu
@pytest.mark.parametrize("reuse_caches", [True, False])
@pytest.mark.parametrize("profile", [(), RANGE])
def test_one_process_builds_with_and_without_tf32(runner, reuse_caches, profile):
    feeds = product_feeds(256)
    for tf32 in (False, True, False, True):
        settings = Settings(tf32=tf32, profile=profile)
        run = runner.run(Job(serialized(PRODUCT), ".", feeds, settings, reuse_caches=reuse_caches))
        errors = [product_error(each, feeds) for each in run.executions]
        assert (max(errors) > 1e-5) == tf32, errors


@pytest.mark.gpu
def test_a_saved_engine_runs_on_many_shapes(runner, tmp_path):
    samples, path = [product_feeds(rows) for rows in (3, 512, 1)], tmp_path / "a.engine"
    library = Library(runner.name, import_tensorrt(runner.name))
    plan = bytes(build_plan(library, Job(serialized(PRODUCT), ".", samples[0], Settings(profile=RANGE))))

    def run_saved(content, *feeds):
        path.write_bytes(content)
        return runner.run(
            Job(b"", ".", feeds[0], Settings(), more_feeds=feeds[1:], saved=str(path), varied=())
        )

    run = run_saved(plan, *samples)
    assert run.profile == RANGE
    assert all(
        product_error(each, feeds) < 1e-3 for each, feeds in zip((run, *run.more), samples, strict=True)
    )
    for content, rows, message in [
        (plan, 513, r"has the shape \[513, 256\], and the engine was built for"),
        (plan[: len(plan) // 2], 3, "cannot load"),
        (serialized(PRODUCT), 3, "is not a TensorRT engine"),
    ]:
        with pytest.raises(InputError, match=message):
            run_saved(content, product_feeds(rows))

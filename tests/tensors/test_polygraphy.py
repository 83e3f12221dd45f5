"""Polygraphy's own code writes the files that we read here, and reads those that we write."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from polygraphy.comparator import RunResults
from polygraphy.json import from_json, save_json

from bisect_trt.errors import InputError
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.spec import InputSpec
from bisect_trt.tensors.write import inputs_json, outputs_json

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SPECS = [InputSpec("x", X.dtype, (2, 3))]
TENSORS = {"x": X.T, "größe": np.array(3), "none": np.zeros((0, 2), bool), "text": np.array(["é"], object)}
NEGATE = '<ir_version: 8, opset_import: ["": 17]> g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }'


def polygraphy_run(folder, flags):
    onnx.save(onnx.parser.parse_model(NEGATE), folder / "model.onnx")
    program = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"
    command = [sys.executable, "-c", program, "run", "model.onnx", "--onnxrt", *flags.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def save_results(path, runners):
    results = RunResults()
    for runner, outputs in runners.items():
        results.add([outputs], runner_name=runner)
    results.save(str(path))


@pytest.mark.parametrize("suffix", [".json", ""])
def test_we_load_what_polygraphy_run_saves(tmp_path, suffix):
    run = polygraphy_run(tmp_path, f"--iterations 2 --save-inputs in{suffix} --save-outputs out{suffix}")
    assert run.returncode == 0, run.stdout + run.stderr
    samples, observed = load_feeds(tmp_path / f"in{suffix}", SPECS), load_observed(tmp_path / f"out{suffix}")
    assert len(samples) == 2
    for feeds, outputs in zip(samples, observed, strict=True):
        np.testing.assert_array_equal(outputs["y"], -feeds["x"], strict=True)


def test_polygraphy_run_compares_against_what_we_save(tmp_path):
    (tmp_path / "in.json").write_bytes(inputs_json({"x": X}))
    (tmp_path / "out.json").write_bytes(outputs_json({"y": -X}, "expected"))
    run = polygraphy_run(tmp_path, "--load-inputs in.json --load-outputs out.json")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "All outputs matched" in run.stdout


def test_polygraphy_decodes_every_kind_of_tensor_we_write():
    [feeds] = from_json(inputs_json(TENSORS))
    [outputs] = RunResults.from_json(outputs_json(TENSORS, "reference"))["reference"]
    for name, array in TENSORS.items():
        assert feeds[name].shape == outputs[name].shape == array.shape
        assert feeds[name].tolist() == outputs[name].tolist() == array.tolist()


def test_bf16_is_written_as_fp32():
    np.testing.assert_array_equal(from_json(inputs_json({"x": X.astype(bfloat16)}))[0]["x"], X, strict=True)


def test_the_bytes_do_not_depend_on_memory_layout():
    assert inputs_json({"x": np.asfortranarray(X)}) == inputs_json({"x": X})


def test_layerwise_files_give_just_the_inputs(tmp_path):
    layerwise = {"before": X + 1, "x": X, "after": X + 2}
    save_json([layerwise], str(tmp_path / "inputs.json"))
    save_results(tmp_path / "outputs.json", {"onnxrt-runner-N0": layerwise})
    old = (tmp_path / "outputs.json").read_text().replace('"LazyArray"', '"LazyNumpyArray"')
    (tmp_path / "old.json").write_text(old)
    samples = load_feeds([tmp_path / name for name in ("inputs.json", "outputs.json", "old.json")], SPECS)
    np.testing.assert_equal(list(samples), [{"x": X}] * 3)


def test_the_tensorrt_runner_is_taken_from_several(tmp_path):
    save_results(tmp_path / "out.json", {"onnxrt-runner-N0": {"y": X}, "trt-runner-N0": {"y": X + 1}})
    np.testing.assert_equal(list(load_observed(tmp_path / "out.json")), [{"y": X + 1}])


def test_several_runners_without_tensorrt_are_refused(tmp_path):
    save_results(tmp_path / "out.json", {"onnxrt-runner-N0": {"y": X}, "tf-runner-N0": {"y": X}})
    with pytest.raises(InputError, match="none of its runners is TensorRT"):
        load_observed(tmp_path / "out.json")


def test_run_results_are_taken_as_they_are():
    results = RunResults()
    results.add([{"y": X}] * 2, runner_name="onnxrt-runner-N0")
    results.add([{"y": X + 1}, {"y": X + 2}], runner_name="trt-runner-N0")
    np.testing.assert_equal(list(load_observed(results)), [{"y": X + 1}, {"y": X + 2}])
    np.testing.assert_equal(list(load_observed(results["onnxrt-runner-N0"][0])), [{"y": X}])

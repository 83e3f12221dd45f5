"""Judging tensors that were saved elsewhere, with no engine."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from bisect_trt import Emulator, InputError, bisect
from bisect_trt.tensors.feeds import load_observed
from tests.planted import case
from tests.shell import Shell

MODEL, INPUTS, _ = case("ok_transposed_attention")


def judged(observed, model=MODEL, inputs=INPUTS, precision="fp16"):
    return bisect(model, inputs, precision, observed=observed, progress=False)


def summary(result):
    return " ".join(str(result).split())


def rounded_outputs(model, inputs):
    return Emulator().run(onnx.load(model.with_name("typed.onnx")), load_observed(inputs)[0])


@pytest.fixture(scope="module")
def polygraphy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("polygraphy") / "outputs.json"
    command = ["run", MODEL, "--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", INPUTS]
    main = "import sys; from polygraphy.tools import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", main, *command, "--save-outputs", path], check=True)
    return path


def test_polygraphys_own_file_is_judged_tensor_by_tensor(polygraphy_file):
    result = judged(polygraphy_file)
    assert (result.verdict, result.backend, result.probes) == ("healthy", "observed", 0)
    assert all(row.replay_excess < 1 for row in result.tensors)
    assert summary(result).startswith("Healthy: graph in fp16 (saved tensors: no engine was run)")


def test_the_command_locates_a_wrong_tensor_in_an_npz(polygraphy_file, tmp_path):
    tensors, shell = load_observed(polygraphy_file)[0], Shell(tmp_path)
    np.savez(shell.folder / "saved.npz", **tensors | {"t8": tensors["t8"] + 1})
    done = shell.run(MODEL, "--fp16", "--inputs", INPUTS, "--observed", "saved.npz")
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "Node n8 (Mul) Cause" in text
    assert "no output that was saved shows it" in text
    assert "For a reproducer and a verified cure, run on the GPU" in text
    assert not any(words in text for words in ("marked", "not verified", "issue.md"))
    assert not (shell.folder / "bisect-graph/issue.md").exists()


def test_outputs_alone_say_whether_rounding_explains_them_but_not_where():
    outputs = rounded_outputs(MODEL, INPUTS)
    assert judged(outputs).verdict == "healthy"
    result = judged({name: array + 1 for name, array in outputs.items()})
    assert result.verdict == "miscompile"
    assert "Not located. It is at or before n21 (Add)." in summary(result)
    assert "To locate it, save every tensor" in summary(result)


def test_a_precision_fault_is_located_from_outputs_alone():
    model, inputs, _ = case("layer_norm_pow")
    result = judged(rounded_outputs(model, inputs), model, inputs)
    assert (result.verdict, result.findings[0].node, result.cure) == ("precision", "n11", None)
    assert "Node n11 (Pow)" in summary(result)
    assert "No engine ran it: n11" in summary(result)


def test_wrong_values_in_a_16_bit_output_are_not_called_a_wrong_type():
    text = "<ir_version: 8, opset_import: ['': 18]> g (float16[2] x) => (float16[2] y) { y = Relu(x) }"
    model = onnx.parser.parse_model(text.replace("'", '"'))
    result = judged(np.float16([1, np.inf]), model, np.float16([1, 2]), None)
    assert "y[1]: expected 2, got inf (1 of 2 elements wrong)" in summary(result)


def test_an_output_that_was_not_saved_is_not_said_to_be_right(polygraphy_file):
    result = judged({"t8": load_observed(polygraphy_file)[0]["t8"]})
    assert result.outputs == ()
    assert "were not judged: 't21'" in summary(result)


def test_tensors_that_cannot_be_judged_are_refused():
    with pytest.raises(InputError, match="inputs that gave them"):
        judged({"t21": [1.0]}, inputs=None)
    with pytest.raises(InputError, match="t21"):
        judged({"another model's": [1.0]})

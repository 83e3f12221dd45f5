"""The torch examples. The notebook has a test of its own."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("onnxscript")

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed_by(monkeypatch, capsys):
    def run(name):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run


def verdicts(text):
    return [line.split(":")[0] for line in text.splitlines() if line.endswith(" run)")]


def test_conv_relu_is_healthy_until_an_inf_is_planted(printed_by):
    text = printed_by("torch_conv_relu_bf16.py")
    assert verdicts(text) == ["Untested", "Healthy", "Miscompile"]
    assert "The module went through ONNX" in text
    assert text.endswith("miscompile (inf_or_nan) in module relu\n")


def test_rounding_does_not_explain_the_error_reported_of_bart(printed_by):
    pytest.importorskip("transformers")
    if not isinstance(
        pytest.importorskip("huggingface_hub").try_to_load_from_cache("facebook/bart-base", "config.json"),
        str,
    ):
        pytest.skip("needs facebook/bart-base, which the example downloads when it is first run")
    text = printed_by("torch_bart_fp16.py")
    assert verdicts(text) == ["Untested", "Healthy", "Miscompile"]
    assert "miscompile (wrong_values) in module decoder.layers.5.final_layer_norm" in text

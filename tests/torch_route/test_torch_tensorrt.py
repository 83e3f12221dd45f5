"""What is particular to Torch-TensorRT: its partitions, its lowered operators and the second opinion."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("tensorrt_rtx")

import torch
from torch import nn

from bisect_trt import bisect
from bisect_trt.backends.emulator import Emulator
from bisect_trt.options import Options
from bisect_trt.state import RunState
from bisect_trt.torch_route import run, through_onnx

FAKES = str(Path(__file__).with_name("fakes"))


class Erf(nn.Module):
    def forward(self, x):
        return x.erf()


class WithoutBias(Emulator):
    def run(self, model, feeds):
        for node in model.graph.node:
            del node.input[2 if node.op_type == "Conv" else len(node.input) :]
        return super().run(model, feeds)


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setattr(run, "_device", lambda *_: "cpu")
    torch.manual_seed(0)
    return lambda *layers, **options: bisect(
        nn.Sequential(*layers),
        torch.randn(1, 3, 8, 8),
        backend="torch-tensorrt",
        jobs=1,
        progress=False,
        **options,
    )


def test_a_module_that_reached_no_engine_is_untested(check):
    result = check(nn.Conv2d(3, 4, 3), nn.ReLU())
    assert result.verdict == "untested"
    assert "min_block_size=1" in str(result)


def test_what_ran_in_pytorch_is_named(check):
    result = check(nn.Tanh(), Erf(), nn.ReLU(), Erf(), compile_options={"min_block_size": 1})
    assert (result.verdict, result.partition.left_to_torch) == ("healthy", {"aten.erf.default": 2})
    assert "2 calls ran in PyTorch and did not test TensorRT: 'aten.erf.default'" in result.notes[0]


def test_a_fault_is_cured_by_its_lowered_operator_and_tried_through_onnx(check, monkeypatch, tmp_path):
    def stand_in_for_tensorrt(backend):
        monkeypatch.setattr(through_onnx, "Options", lambda **given: Options(**given | {"backend": backend}))

    stand_in_for_tensorrt(Emulator())
    layers = nn.Tanh(), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Sigmoid(), nn.Tanh(), nn.ReLU(), nn.Hardtanh()
    result = check(*layers, compile_options={"torch_executed_ops": {torch.ops.aten.sigmoid.default}})
    (finding,) = result.findings
    assert (finding.op_type, finding.module, finding.through_onnx) == ("aten.conv2d.default", "1", False)
    assert result.cure.settings.compilation.torch_executed_ops == (
        "aten.convolution.default",
        "aten.sigmoid.default",
    )

    folder = result.save(tmp_path)
    issue = (folder / "issue.md").read_text()
    assert "Torch-TensorRT Version: 0.0.fake" in issue and "points to Torch-TensorRT's converters" in issue
    assert "min_block_size=1" in issue
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "repro.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "REPRODUCED")

    stand_in_for_tensorrt(WithoutBias())
    state = RunState.open(Options())
    assert through_onnx.shows_through_onnx(result, finding, state) is True
    state.close()

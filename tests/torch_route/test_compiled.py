import runpy
import subprocess
import sys
import zipfile

import pytest

pytest.importorskip("torch")

import torch

from bisect_trt import Result, bisect
from bisect_trt.errors import InputError
from tests.planted_torch import Stack, example, planted

DEPTH, ODD = 28, (9, 20)


def with_fault(fault, module=None, inputs=None, **options):
    module, inputs = module or Stack(DEPTH, ODD), example() if inputs is None else inputs
    keywords = {"fault": fault} if fault else {}
    return bisect(
        module, inputs, compile=planted, compile_options=keywords, jobs=1, progress=False, **options
    )


def status_of(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(script), run_name="__main__")
    return ending.value.code


def is_right(module, inputs, fault):
    return module


def test_a_wrong_operator_is_found_reduced_and_cured(tmp_path, monkeypatch):
    result = with_fault("tanh_as_sigmoid")
    (finding,) = result.findings
    assert result.node_count > 300
    assert (finding.verdict, finding.nodes, finding.repeats) == ("miscompile", ("tanh",), ("tanh_1",))
    assert (finding.op_type, finding.module) == ("aten.tanh.default", "blocks.9")
    assert "planted_torch.py:" in finding.source and "torch.tanh(" in finding.source
    assert finding.verified and finding.reproducer.synthetic
    assert "torch_executed_ops={'torch.ops.aten.tanh.default'}" in str(result)

    folder = result.save(tmp_path / "result")
    script = (folder / "repro.py").read_text()
    assert len(script.splitlines()) < 70 and "bisect_trt" not in script
    assert status_of(folder / "repro.py", monkeypatch) == 1
    monkeypatch.setitem(sys.modules, "mended", sys.modules[__name__])
    assert status_of(folder / "repro.py", monkeypatch, "mended:is_right") == 0
    assert status_of(folder / "repro.py", monkeypatch, "mended:missing") == 2
    issue = (folder / "issue.md").read_text()
    assert script in issue and "## To Reproduce" in issue and "planted_torch.py" not in issue
    assert zipfile.ZipFile(folder / "reproducer.zip").namelist() == ["repro.py", "issue.md"]
    assert (Result.load(folder).save(tmp_path / "again") / "repro.py").read_text() == script


def test_a_fault_that_marking_hides_is_reduced_to_its_two_nodes():
    result = with_fault("bad_fusion", anonymize=True)
    (finding,) = result.findings
    assert (finding.seen, finding.op_type, len(finding.nodes)) == ("unmarked", "aten.tanh.default", 2)
    assert {finding.node, *finding.repeats} == {"tanh", "tanh_1"}
    assert len(result.cure.mark_outputs) == 2
    assert sum(array.size for array in finding.reproducer.inputs.values()) <= 16


def test_an_exception_is_reduced_to_its_node(tmp_path, monkeypatch):
    result = with_fault("refuses_cumsum")
    (finding,) = result.findings
    assert (finding.verdict, finding.op_type, len(finding.nodes)) == (
        "build_failure",
        "aten.cumsum.default",
        1,
    )
    assert finding.explanation == "NotImplementedError: There is no kernel for a running sum."
    assert status_of(result.save(tmp_path) / "repro.py", monkeypatch) == 1


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 24))

    def forward(self, x):
        mean = x.pow(2).mean(-1, keepdim=True)
        return x * mean.rsqrt() * self.weight


def test_an_overflow_in_one_sample_is_cured_by_a_module_that_loads(tmp_path):
    samples = [example(), 400 * example(seed=1)]
    result = with_fault(None, Norm(), samples, precision="fp16")
    (finding,) = result.findings
    assert (finding.cause, finding.op_type, finding.sample) == ("overflow", "aten.pow.Tensor_Scalar", 1)
    assert "x.pow(2)" in result.cure.sources[0]
    fixed = runpy.run_path(str(result.save(tmp_path) / "fixed.py"))["load"]()
    torch.testing.assert_close(fixed(samples[1].half())[0].float(), Norm()(samples[1]), atol=0.01, rtol=0.01)
    assert with_fault(None, Norm(), samples, precision="fp16", keep_fp32="aten").verdict == "healthy"


def test_a_right_compiler_is_healthy_at_each_length():
    result = with_fault(None, Stack(2, [1]), [example(10), example(7)], precision="bf16")
    assert (result.verdict, result.samples, result.precision) == ("healthy", 2, "bf16")
    assert any("dynamic axes was not tested" in note for note in result.notes)


def test_a_keyword_that_the_compiler_does_not_take_is_no_finding():
    with pytest.raises(InputError, match=r"check its options.*falt"):
        bisect(Norm(), example(), compile=planted, compile_options={"falt": 1}, jobs=1, progress=False)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [("model.onnx", {}, "takes a torch module"), (Norm(), {"min_shapes": "x:1x1x24"}, "min-shapes cannot")],
)
def test_what_is_only_for_onnx_is_refused(model, options, reason):
    with pytest.raises(InputError, match=reason):
        with_fault(None, model, **options)


def test_the_command_takes_a_saved_program(tmp_path):
    path, out = tmp_path / "stack.pt2", tmp_path / "out"
    torch.export.save(torch.export.export(Stack(2, [1]), (example(),)), path)
    flags = "--trust-pt2 --fp16 --jobs 1 --compile tests.planted_torch:planted"
    flags += " --compile-option fault=tanh_as_sigmoid"
    command = [sys.executable, "-m", "bisect_trt", path, "--out", out, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "tanh (aten.tanh.default), in module blocks.1" in done.stdout
    assert "torch.float16" in (out / "repro.py").read_text()


@pytest.mark.gpu
def test_torch_tensorrt_says_when_it_compiled_nothing():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    pytest.importorskip("torch_tensorrt")
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
    route = {"inputs": torch.randn(1, 3, 8, 8), "backend": "torch-tensorrt", "progress": False}
    assert bisect(module, **route).verdict == "untested"
    assert bisect(module, **route, compile_options={"min_block_size": 1}).verdict == "healthy"

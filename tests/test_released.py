"""What the released version stored still opens. Commit 66b2c01 wrote fixtures/results/released-*."""

import shutil
from dataclasses import replace

import pytest

from bisect_trt import Result, bisect
from bisect_trt.backends import engine
from tests.planted import CASES, case

RESULTS = CASES.parent / "results"


@pytest.mark.parametrize(
    ("name", "verdict", "nodes", "kept"),
    [
        ("released-precision", "precision", ("n11",), 4),
        ("released-miscompile", "miscompile", ("n5", "n6"), 0),
    ],
)
def test_a_released_folder_opens_whole_and_can_be_saved_again(name, verdict, nodes, kept, tmp_path):
    result = Result.load(RESULTS / name)
    (finding,) = result.findings
    assert (result.verdict, finding.nodes, finding.verified) == (verdict, nodes, True)
    assert (len(result.keep_fp32), len(result.tensors)) == (kept, result.node_count)
    assert finding.reproducer.inputs.keys() == {value.name for value in finding.model.graph.input}
    again = Result.load(result.save(tmp_path / "again"))
    assert (str(again), again.cure.model) == (str(result), result.cure.model)


def test_a_run_resumes_from_released_probes(tmp_path, monkeypatch):
    # Probes are known by the runtime too, which was an older onnxruntime.
    released = Result.load(RESULTS / "released-precision")
    monkeypatch.setattr(engine, "_EMULATOR", replace(released.runtime))
    probes = tmp_path / "probes.jsonl"
    shutil.copy(RESULTS / "released-precision" / ".probes.jsonl", probes)
    before = probes.read_text()
    result = bisect(*case("layer_norm_pow")[:2], "fp16", "emulator", 1, resume=probes, progress=False)
    assert (probes.read_text(), result.findings[0].model) == (before, released.findings[0].model)

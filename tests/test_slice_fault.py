"""The fault that the tool was first asked for: Slices that are right alone, and wrong before a Concat."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt import Emulator, bisect
from tests.planted import ZeroSlices, recommender

VARIANTS = {
    "plain": ({}, False, "always"),
    "marking hides it": ({}, True, "unmarked"),
    "smaller than rounding": ({"influence": 1e-5}, False, "marked"),
    "50 nodes away": ({"distance": 50}, False, "always"),
    "50 nodes away and hidden": ({"distance": 50}, True, "unmarked"),
}


@pytest.mark.parametrize(("shape", "marking_hides", "seen"), VARIANTS.values(), ids=VARIANTS)
def test_the_slice_is_blamed_and_reduced_to_itself_and_the_concat(shape, marking_hides, seen):
    model, feeds = recommender(**shape)
    backend = ZeroSlices(marking_hides)
    result = bisect(model, feeds, "bf16", backend, progress=False)

    finding = result.findings[0]
    assert (result.verdict, finding.seen, finding.verified) == ("miscompile", seen, True)
    assert {found.op_type for found in result.findings} == {"Slice"}
    assert finding.tensor == f"{finding.node}:0"
    assert finding.nodes == (finding.node, "interaction/concat")
    onnx.checker.check_model(finding.model, full_check=True)
    inputs, wrong = finding.reproducer.inputs, finding.reproducer.mismatch.tensor
    assert np.allclose(Emulator().run(finding.model, inputs)[wrong], finding.reproducer.expected[wrong])
    assert not np.allclose(backend.run(finding.model, inputs)[wrong], finding.reproducer.expected[wrong])


def test_both_slices_are_reported_with_their_values_and_cured():
    result = bisect(*recommender(), "bf16", ZeroSlices(), progress=False)
    (finding,) = result.findings
    assert (finding.node, finding.repeats) == ("user/slice_tile_num", ("item/slice_tile_num",))
    assert {(element.expected, element.actual) for element in finding.mismatch.elements} == {(23, 0)}
    assert result.keep_fp32 == ["user/slice_tile_num", "item/slice_tile_num"]


def test_the_model_is_healthy_in_fp16():
    assert bisect(*recommender(), "fp16", ZeroSlices(), progress=False).verdict == "healthy"


SCRIPT = """
import bisect_trt
from tests.planted import ZeroSlices, recommender

class Mine:
    def run(self, model, feeds):
        return ZeroSlices().run(model, feeds)

print("the script starts")
print(bisect_trt.bisect(*recommender(), precision="bf16", backend=Mine()).findings[0].nodes)
"""


def test_a_script_with_no_main_guard_defines_the_backend(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{SCRIPT}")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True, cwd=tmp_path)
    assert done.stdout == "the script starts\n('user/slice_tile_num', 'interaction/concat')\n"
    assert list(tmp_path.iterdir()) == [script]

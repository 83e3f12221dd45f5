"""With no GPU, `auto` still has the real TensorRT for RTX parse and build."""

import subprocess
import sys

import numpy as np
import pytest

from bisect_trt import MachineError, bisect, close_workers
from bisect_trt.backends.tensorrt import installed
from tests.graph.models import parse
from tests.planted import case

pytestmark = pytest.mark.skipif(installed() != ["tensorrt-rtx"], reason="auto does not pick TensorRT for RTX")


@pytest.fixture(autouse=True, scope="module")
def no_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        close_workers()
        yield
    close_workers()


def test_a_model_that_builds_stays_untested():
    result = bisect(*case("exact_3")[:2], "fp16", jobs=2, progress=False)
    assert (result.verdict, result.backend, result.fallback) == ("untested", "emulator", "no GPU is visible")
    with pytest.raises(MachineError, match="No GPU"):
        bisect(*case("exact_3")[:2], "fp16", "tensorrt-rtx", progress=False)


def test_a_model_that_does_not_build_is_reduced_and_verified(tmp_path):
    model, inputs, facts = case("or_cast_build")
    result = bisect(model, inputs, facts["precision"], jobs=2, progress=False)
    (finding,) = result.findings
    assert (result.verdict, result.backend, finding.verified) == ("build_failure", "tensorrt-rtx", True)
    assert len(finding.nodes) <= 3 and "no GPU: built, not run" in str(result)
    assert subprocess.run([sys.executable, result.save(tmp_path) / "repro.py"]).returncode == 1


def test_the_parsers_complaint_about_the_driver_is_no_machine_error():
    model = parse("(uint8[4] x) => (uint8[4] y) { y = Add(x, x) }")
    result = bisect(model, {"x": np.ones(4, np.uint8)}, "fp32", jobs=2, progress=False)
    assert (result.verdict, result.findings[0].node) == ("build_failure", "Y")
    assert "driver" not in str(result)

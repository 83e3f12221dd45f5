"""From a model to repro.py, on the strict fake, for faults that only some builds or executions show."""

import re
import subprocess
import sys

import numpy as np
import pytest

from bisect_trt import Result, bisect, close_workers
from bisect_trt.races import AFTER_OTHER_INPUTS, FALLBACK, SPECIALISED
from tests.backends.running_fake import install
from tests.graph.models import parse

RTX, TEN = "1.6.1.120", "10.16.1.11"
FEEDS = {"x": np.float32([[0.5, -1], [2, 0.25], [-0.75, 1.5]])}


@pytest.fixture
def on_fake(tmp_path, monkeypatch):
    """The result, and a function that runs its repro.py."""

    def run(version, fault, batch="3"):
        environment = install(tmp_path / "site", version, fault)
        monkeypatch.syspath_prepend(tmp_path / "site")
        model = parse(f"(float[{batch},2] x) => (float[{batch},2] y) {{ t = Tanh(x)  y = Add(t, x) }}")
        backend = "tensorrt-rtx" if version == RTX else "tensorrt"
        result = bisect(model, FEEDS, "fp32", backend, jobs=1, progress=False)
        command = [sys.executable, result.save(tmp_path / "out") / "repro.py"]
        return result, lambda: subprocess.run(command, env=environment, capture_output=True, text=True)

    close_workers()
    yield run
    close_workers()


def test_a_right_engine_is_healthy(on_fake):
    assert on_fake(RTX, None, "n")[0].verdict == "healthy"


@pytest.mark.parametrize(
    ("version", "fault", "batch", "condition"),
    [
        (RTX, "fallback", "n", FALLBACK),
        (RTX, "specialised", "n", SPECIALISED),
        (TEN, "state", "3", AFTER_OTHER_INPUTS),
    ],
)
def test_a_fault_of_some_executions_is_verified_and_shown(on_fake, version, fault, batch, condition):
    result, repro = on_fake(version, fault, batch)
    (finding,) = result.findings
    assert (result.verdict, finding.nodes, finding.verified) == ("miscompile", ("T",), True)
    assert (finding.reproducer.condition, finding.intermittent) == (condition, False)
    assert bool(finding.reproducer.profile) == (batch == "n")
    done = repro()
    assert done.returncode == 1, done.stdout
    assert re.search(f"{condition.capitalize()}:\n't': [1-9]", done.stdout) and "'t': 0 of" in done.stdout


def test_a_fault_of_one_tactic_is_verified_and_ships_with_it(on_fake, tmp_path):
    result, repro = on_fake(TEN, "tactic")
    (finding,) = result.findings
    assert (finding.nodes, finding.verified, finding.reproducer.tactics) == (("T",), True, b"bad!")
    assert Result.load(tmp_path / "out").findings[0].reproducer.tactics == b"bad!"
    assert repro().returncode == 1
    (tmp_path / "out/timing.cache").write_bytes(b"")
    assert repro().returncode == 0


def test_a_fault_of_any_tactic_ships_with_none(on_fake, tmp_path):
    result, repro = on_fake(TEN, "always")
    assert result.findings[0].reproducer.tactics is None and not (tmp_path / "out/timing.cache").exists()
    assert repro().returncode == 1

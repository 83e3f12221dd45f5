"""Build failures, crashes, hangs, faults that come and go, and runs that are cut short."""

import json
import subprocess
import sys
import time
from pathlib import Path

import onnx
import psutil
import pytest

from bisect_trt import MachineError, bisect
from bisect_trt.backends.protocol import Failure
from bisect_trt.judge.faults import signature
from bisect_trt.reduce.search import Search
from tests.planted import Crashes, FailsToBuild, Hangs, Planted, chain
from tests.reduce.in_process import stopping_at


def only_finding(backend, length=16, **options):
    (finding,) = bisect(*chain(length), "fp16", backend, progress=False, **options).findings
    return finding


def test_a_build_failure_does_not_slide_to_another_error():
    finding = only_finding(FailsToBuild("n3", needs=["n11"]))
    assert (finding.verdict, finding.node, finding.nodes) == ("build_failure", "n3", ("n3", "n11"))
    assert finding.verified
    assert finding.reproducer.message.startswith("Error 10")


def test_a_crash_is_reduced():
    finding = only_finding(Crashes("n3", needs=["n4"]), length=6)
    assert (finding.verdict, finding.nodes, finding.verified) == ("crash", ("n3", "n4"), True)
    assert "SIGTERM" in finding.reproducer.message
    assert finding.reproducer.crash_code == "SIGTERM"


def test_a_hang_is_reduced():
    finding = only_finding(Hangs("n1"), length=3, timeout=1.5, jobs=3)
    assert (finding.verdict, finding.nodes, finding.verified) == ("hang", ("n1",), True)
    assert finding.reproducer.timeout == 2


class Alternating(Planted):
    """Strikes on every second build that it could, counted across processes."""

    def __init__(self, node, needs, counter):
        super().__init__(node, needs)
        self.counter = counter

    def strike(self, graph, feeds, victims):
        with self.counter.open("ab", buffering=0) as file:
            file.write(b".")
            return super().strike(graph, feeds, victims if file.tell() % 2 else [])


def test_a_fault_that_shows_half_the_time_is_reduced_and_has_a_rate(tmp_path):
    finding = only_finding(Alternating("n5", ["n9"], tmp_path / "builds"), jobs=1)
    assert (finding.node, finding.verified) == ("n5", True)
    assert set(finding.nodes) == {"n5", "n9"}
    assert 0 < finding.reproducer.failures < finding.reproducer.runs


class OnlyWhenWarm(Planted):
    """Small graphs go wrong only in a process that has built another."""

    builds = 0

    def run(self, model, feeds):
        self.builds += 1
        return super().run(model, feeds)

    def victims(self, graph):
        return super().victims(graph) if self.builds > 1 or "n6" in graph.position else []


def test_what_fails_verification_gives_way_to_what_passes_it():
    finding = only_finding(OnlyWhenWarm("n5"), length=8, jobs=1)
    assert finding.verified == (finding.reproducer.failures > 0)
    assert (finding.nodes, finding.verified) == (("n5", "n6"), True)


class Slow(Planted):
    def run(self, model, feeds):
        time.sleep(0.15)
        return super().run(model, feeds)


def far_apart():
    return Slow("n2", needs=["n37"])


def test_ctrl_c_leaves_the_best_reproducer_so_far_and_does_not_call_it_verified():
    with stopping_at(Search, "drop"):
        result = bisect(*chain(40), "fp16", Planted("n2", ["n9"]), progress=False)
    (finding,) = result.findings
    assert (result.stopped, finding.verified, finding.reproducer.minimal) == (True, False, False)
    assert {"n2", "n9"} < set(finding.nodes) < {f"n{index}" for index in range(40)}


def test_a_time_limit_that_ends_before_the_verdict_gives_no_answer():
    with pytest.raises(MachineError, match="time limit"):
        bisect(*chain(3), "fp16", Hangs("n1"), time_limit=0.5, progress=False)


def test_a_killed_run_leaves_no_process_and_the_next_goes_on_from_its_probes(tmp_path):
    model, feeds = chain(40)
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "inputs.json").write_text(json.dumps({"x": feeds["x"].tolist()}))
    command = [
        sys.executable,
        "-m",
        "bisect_trt",
        tmp_path / "model.onnx",
        "--inputs",
        tmp_path / "inputs.json",
    ]
    command += [
        "--fp16",
        "--json",
        "--jobs",
        "1",
        "--backend",
        "tests.reduce.test_no_result:far_apart",
        "--out",
    ]

    def start(folder):
        return subprocess.Popen(
            [*command, tmp_path / folder], stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        )

    whole, killed = start("whole"), start("resumed")
    probes = tmp_path / "resumed" / ".probes.jsonl"
    while not (probes.exists() and probes.read_text().count("\n") >= 12):
        assert killed.poll() is None
        time.sleep(0.05)
    workers = psutil.Process(killed.pid).children(recursive=True)
    killed.kill()
    killed.communicate()
    first, second = (json.loads(process.communicate()[0]) for process in (whole, start("resumed")))
    assert workers
    assert not [
        worker for worker in workers if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE
    ]
    assert second["findings"][0]["nodes"] == first["findings"][0]["nodes"] == ["n2", "n37"]
    assert (tmp_path / "whole/minimal.onnx").read_bytes() == (tmp_path / "resumed/minimal.onnx").read_bytes()
    assert second["probes"] <= first["probes"] - 12


def same(first, second, names=()):
    return signature(Failure("build_failure", first), names) == signature(
        Failure("build_failure", second), names
    )


def test_signatures_leave_out_only_what_differs_between_graphs():
    assert same("no tactic for {ForeignNode[a...b]} at 0x7f3a", "no tactic for {ForeignNode[c]} at 0x11")
    assert same(
        "In node 12 with name: fc/1: bad [4, 8]", "In node 0 with name: out: bad [2]", ["fc/1", "out"]
    )
    assert same("cannot place x_fp16 or __mye_312", "cannot place y or __mye_9", ["x", "y"])
    assert not same("formats.cpp:2926: CHECK failed", "formats.cpp:1204: CHECK failed")
    assert not same("Error Code 4: bad x", "Error Code 10: bad x", ["x"])

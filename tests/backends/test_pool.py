"""The worker pool, and the pipeline on runners that stand in for TensorRT."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt import MachineError, bisect
from bisect_trt.backends import choose
from bisect_trt.backends.emulator import run_emulated
from bisect_trt.backends.pool import pool_for
from bisect_trt.backends.protocol import Job, Run
from bisect_trt.backends.worker import BackendRunner
from bisect_trt.errors import GpuMemoryError, NoGpuError
from bisect_trt.graph.cast import lower, own_low_type, with_boundary_casts
from bisect_trt.graph.load import load_model
from bisect_trt.graph.model import FLOAT16
from bisect_trt.options import Options
from bisect_trt.parallel import Guesses, Stopped, in_background
from bisect_trt.settings import Runtime, Settings, ShapeRange
from tests.graph.models import parse
from tests.planted import case

JOB = Job(b"", "", {}, Settings())


@dataclass
class Fussy:
    """Runs out of memory until it has been tried `tries` times."""

    counter: Path
    tries: int = 0

    def start(self):
        return Runtime("fussy")

    def run(self, job):
        with self.counter.open("ab", buffering=0) as file:
            file.write(b".")
            if file.tell() <= self.tries:
                raise GpuMemoryError("out of memory")
        return Run(log=str(os.getpid()))


def test_a_fresh_job_never_gets_a_used_worker(tmp_path):
    pool = pool_for(Fussy(tmp_path / "runs"), 1)
    first, again, fresh, fresher = (pool.run(JOB, 60, threading.Event(), new).log for new in (0, 0, 1, 1))
    assert first == again
    assert len({first, fresh, fresher}) == 3


class Tuned(Fussy):
    def run(self, job):
        return Run(log=os.environ["GLIBC_TUNABLES"])


def test_each_of_a_workers_tunables_has_a_name_and_a_value(tmp_path):
    tunables = pool_for(Tuned(tmp_path), 1).run(JOB, 60, threading.Event(), fresh=False).log
    assert all(re.fullmatch(r"[\w.]+=[^=]+", entry) for entry in tunables.split(":"))


def test_needed_work_goes_before_a_guess_and_an_abandoned_one_never_runs(tmp_path):
    pool, stop = pool_for(Fussy(tmp_path / "runs"), 1), threading.Event()
    order = []

    def take_turn(name):
        with pool._lease(stop, fresh=False):
            order.append(name)

    with Guesses() as guesses:
        with pool._lease(stop, fresh=False), Guesses() as wrong:
            turns = [
                wrong.start(partial(take_turn, "abandoned"), priority=0),
                guesses.start(partial(take_turn, "unlikely"), priority=-2),
                guesses.start(partial(take_turn, "likely")),
                in_background(partial(take_turn, "needed")),
            ]
            while len(pool._waiting) < len(turns):
                time.sleep(0.01)
        wait(turns)
    assert order == ["needed", "likely", "unlikely"]


def test_the_end_of_one_call_is_no_crash_in_another(tmp_path):
    pool = pool_for(Fussy(tmp_path / "runs"), 2)
    ended, going = threading.Event(), threading.Event()
    with pool._lease(going, fresh=False) as spared:
        with pytest.raises(Stopped), pool._lease(ended, fresh=True) as killed:
            ended.set()
            pool.interrupt()
        assert not killed.alive
        assert not spared.run(JOB, 60).failure


def test_memory_pressure_means_fewer_workers(tmp_path):
    pool = pool_for(Fussy(tmp_path / "runs", tries=2), 4)
    assert not pool.run(JOB, 60, threading.Event(), False).failure
    assert pool.size == 1


def test_out_of_memory_with_one_worker_is_the_machines_fault(tmp_path):
    with pytest.raises(MachineError, match="out of memory"):
        pool_for(Fussy(tmp_path / "runs", tries=9), 2).run(JOB, 60, threading.Event(), False)


class Killed(Fussy):
    def run(self, job):
        try:
            return super().run(job)
        except GpuMemoryError:
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_the_system_kills_is_no_crash_of_the_engine(tmp_path):
    pool = pool_for(Killed(tmp_path / "runs", tries=1), 2)
    assert not pool.run(JOB, 60, threading.Event(), False).failure and pool.size == 1
    with pytest.raises(MachineError, match="SIGKILL, as happens when memory runs out"):
        pool_for(Killed(tmp_path / "more", tries=9), 1).run(JOB, 60, threading.Event(), False)


@pytest.mark.parametrize(("backend", "size"), [("tensorrt", 1), ("tensorrt-rtx", 8)])
def test_a_builder_that_times_tactics_has_the_gpu_to_itself(monkeypatch, tmp_path, backend, size):
    monkeypatch.setattr(choose, "TensorRTRunner", lambda *_: Fussy(tmp_path))
    assert choose.start_workers(Options(backend=backend, jobs=8)).size == size


class TellsItsSettings:
    def run(self, model, feeds, settings):
        return {"y": np.array([settings.tf32, *settings.profile[0].max])}


def test_a_backend_that_asks_for_the_settings_gets_them():
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString()
    settings = Settings(tf32=True, profile=(ShapeRange("x", (1,), (4,), (8,)),))
    run = BackendRunner(TellsItsSettings(), Runtime("own")).run(Job(model, "", {}, settings))
    assert run.outputs["y"].tolist() == [1, 8]


@dataclass
class TensorRT10:
    """Casts a weakly typed graph itself, as the builder does."""

    error: Exception | None = None

    def start(self):
        if self.error:
            raise self.error
        return Runtime("tensorrt", "10.14.1.48")

    def run(self, job):
        model = onnx.load_from_string(job.model)
        onnx.load_external_data_for_model(model, job.folder)
        graph = load_model(model).fitted(job.feeds)
        if job.settings.typing == "weak":
            assert not own_low_type(graph)
            if job.settings.weak_precision == "fp16":
                graph = with_boundary_casts(lower(graph, FLOAT16, job.keep_fp32))
        else:
            assert not (job.keep_fp32 or job.settings.weak_precision)
        return Run(run_emulated(graph, job.feeds, False))


def on(runner, monkeypatch, name, backend="auto", **options):
    monkeypatch.setattr(choose, "installed", lambda: ["tensorrt"])
    monkeypatch.setattr(choose, "TensorRTRunner", lambda *_: runner)
    return bisect(*case(name)[:2], "fp16", backend, progress=False, **options)


@pytest.mark.parametrize("typing", ["weak", "strong"])
def test_tensorrt_10_is_weakly_typed_unless_told_otherwise(monkeypatch, typing):
    result = on(TensorRT10(), monkeypatch, "layer_norm_pow", strongly_typed=typing == "strong")
    (finding,) = result.findings
    assert (result.settings.typing, finding.node, finding.verified) == (typing, "n11", True)
    assert result.keep_fp32 == ["n11", "n12", "n13", "n14"]
    assert any(node.op_type == "Cast" for node in finding.model.graph.node) == (typing == "strong")


def test_only_auto_falls_back_and_only_for_want_of_a_gpu(monkeypatch):
    no_gpu = TensorRT10(NoGpuError("no GPU"))
    assert on(no_gpu, monkeypatch, "exact_3").verdict == "untested"
    with pytest.raises(MachineError, match="no GPU"):
        on(no_gpu, monkeypatch, "exact_3", "tensorrt")
    with pytest.raises(MachineError, match="will not load"):
        on(TensorRT10(MachineError("will not load")), monkeypatch, "exact_3")


class RarelyRacing(TensorRT10):
    def run(self, job):
        run = super().run(job)
        spoiled = {name: array * 3 + 1 for name, array in run.outputs.items()}
        return replace(run, other_outputs=(spoiled,)) if job.thorough else run


def test_the_verdict_rests_on_a_thorough_run(monkeypatch):
    assert on(RarelyRacing(), monkeypatch, "ok_linear_clip").verdict == "miscompile"


CHILDREN = """
import multiprocessing, os, sys, threading
from bisect_trt.backends.pool import pool_for
from tests.backends.test_pool import JOB, Fussy, Path

def worker():
    return pool_for(Fussy(Path(os.devnull), -1), 1).run(JOB, 60, threading.Event(), False).log

if __name__ == "__main__":
    own = worker()
    if sys.argv[1] == "os.fork":
        if not (child := os.fork()):
            sys.exit(worker() == own)
        assert os.waitpid(child, 0)[1] == 0
    else:
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            assert pool.apply(worker) != own
    assert worker() == own
"""


@pytest.mark.parametrize("start", ["os.fork", "fork", "spawn"])
def test_a_child_process_gets_its_own_workers_and_leaves_its_parents_alone(tmp_path, start):
    (tmp_path / "children.py").write_text(CHILDREN)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "children.py", start]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr

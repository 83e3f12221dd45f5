"""The loop inside a worker process, and the runner that wraps a user's own backend."""

import copy
import inspect
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import cloudpickle

from bisect_trt.backends.protocol import Backend, Failure, Job, Run, Runner
from bisect_trt.errors import BisectError, BuildError, InputError, MachineError
from bisect_trt.races import AFTER_OTHER_INPUTS
from bisect_trt.settings import Runtime, Settings

if TYPE_CHECKING:
    import onnx

    from bisect_trt.tensors.spec import Tensors


class BackendRunner:
    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        self._backend, self._runtime = backend, runtime

    @property
    def backend_class(self) -> type:
        return type(self._backend)

    @property
    def _takes_settings(self) -> bool:
        try:
            return "settings" in inspect.signature(self._backend.run).parameters
        except ValueError:  # A compiled function may have no signature.
            return False

    def start(self) -> Runtime:
        # Now, so that it does not count towards the first job's time.
        import_module("onnx")
        return self._runtime

    def run(self, job: Job) -> Run:
        import onnx

        from bisect_trt.backends.turns import joined, other_feeds

        model = onnx.load_from_string(job.model)
        onnx.load_external_data_for_model(model, job.folder)

        def on_a_copy(feeds: "Tensors") -> Run:
            """A backend may change the model that it is given."""
            return self._run_once(copy.deepcopy(model), feeds, job.settings)

        more = list(map(on_a_copy, job.more_feeds))
        if failed := next((each for each in more if each.failure), None):
            return failed
        if not job.varied:
            return replace(self._run_once(model, job.feeds, job.settings), more=tuple(more))
        run = on_a_copy(job.feeds)
        # The other inputs have no reference, so a failure on them is not held against the backend.
        if run.failure or on_a_copy(other_feeds(job.feeds, job.varied)).failure:
            return run
        again = on_a_copy(job.feeds)
        return run if again.failure else joined(run, replace(again, condition=AFTER_OTHER_INPUTS))

    def _run_once(self, model: "onnx.ModelProto", feeds: "Tensors", settings: Settings) -> Run:
        import numpy as np

        try:
            outputs = self._backend.run(
                model, feeds, **{"settings": settings} if self._takes_settings else {}
            )
        except BuildError as error:
            return Run(failure=Failure("build_failure", str(error)))
        except (MachineError, MemoryError):
            raise
        except Exception as error:
            return Run(failure=Failure("crash", f"{type(error).__name__}: {error}"))
        names = [info.name for info in model.graph.output]
        if missing := [name for name in names if not hasattr(outputs, "keys") or name not in outputs]:
            raise InputError(
                f"The backend's run must return every output by name. {missing[0]!r} is missing."
            )
        # Copied, since a backend may write the next sample's results into the same buffers.
        return Run({name: np.array(outputs[name]) for name in names})


def serve(connection: Connection, pickled_runner: bytes, log_path: str, parent: int) -> None:
    """Answer first with the Runtime, then with a Run for each Job. An error takes the answer's place."""
    # Ctrl-C is the parent's to handle, and nothing may reach its stdout, which can hold JSON.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:  # The pool was closed during this worker's launch.
        return
    os.dup2(log, 1)
    os.dup2(log, 2)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    try:
        runner: Runner = cloudpickle.loads(pickled_runner)
        connection.send(runner.start())
        while True:
            run = runner.run(connection.recv())
            sys.stdout.flush()
            connection.send(run)
    except (EOFError, BrokenPipeError):
        pass
    except BisectError as error:
        connection.send(error)
    except Exception as error:
        connection.send(MachineError(f"A worker failed: {type(error).__name__}: {error}"))
    os._exit(0)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)

"""The worker's side of the backend: start once, run jobs, and tell the engine's faults from the machine's."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from bisect_trt.backends.protocol import Failure, Job, Run
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.cuda import CudaError, Gpu, driver_version, import_driver
from bisect_trt.backends.tensorrt.library import Library, import_tensorrt, installed
from bisect_trt.errors import BuildError, GpuMemoryError, MachineError, NoGpuError
from bisect_trt.settings import Runtime

OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?memory|cuda ?error:? 2\b|cudaErrorMemoryAllocation|bytes\) could not be allocated"
    r"|insufficient memory|memory is insufficient",
    re.IGNORECASE,
)
UNUSABLE_GPU = re.compile(
    r"cannot run on this GPU|(not support (this|the current)|unsupported|but got) compute capability"
    r"|SM ?\d+ is not supported by this TensorRT|driver version is insufficient|CUDA initialization failure",
    re.IGNORECASE,
)


@dataclass
class TensorRTRunner:
    # A key of TENSORRTS.
    name: str
    device: int = 0
    plugins: tuple[str, ...] = ()

    def start(self) -> Runtime:
        if self.name not in installed():
            raise NoGpuError(f"{self.name} is not installed: pip install {self.name}")
        with ThreadPoolExecutor(1) as pool:
            opening = pool.submit(Gpu, import_driver(), self.device)
            try:
                trt = import_tensorrt(self.name)
                # It needs numpy, which loads for free while the driver makes a context.
                import_module("bisect_trt.backends.tensorrt.execute")
            finally:
                # Its error wins: with no GPU, it does not matter whether TensorRT loads.
                self._gpu = gpu = opening.result()
        gpu.make_current()
        try:
            self._library = Library(self.name, trt, self.plugins)
        except MachineError as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise GpuMemoryError(str(error)) from None
            raise
        self._caches = Caches()
        # The serialised engine of the last job, by its series.
        self._plans: dict[str, Any] = {}
        capability = ".".join(map(str, gpu.compute_capability))
        self._runtime = Runtime(
            self.name, trt.__version__, gpu.name, capability, driver_version(), gpu.cuda_version
        )
        return self._runtime

    def run(self, job: Job) -> Run:
        self._library.log.clear()
        # In two steps, so that no traceback still holds the engine when a machine error is raised.
        run = self._attempt(job)
        failure = run.failure and self._blame(run.failure)
        return replace(run, failure=failure, log=str(self._library.log))

    def _attempt(self, job: Job) -> Run:
        from bisect_trt.backends.tensorrt.build import build_plan
        from bisect_trt.backends.tensorrt.execute import ExecutionError, run_plan

        caches, plan = self._caches if job.reuse_caches else None, None
        try:
            self._gpu.make_current()
            has_bf16 = self._gpu.compute_capability >= (8, 0)
            plan = self._plans.get(job.series) or build_plan(self._library, job, caches, has_bf16=has_bf16)
            self._plans = {job.series: plan} if job.series else {}
            return run_plan(self._library, self._gpu, plan, job, caches) if job.execute else Run()
        except BuildError as error:
            return Run(failure=Failure("build_failure", str(error), is_from_builder=plan is None))
        except CudaError as error:
            return Run(failure=Failure("crash", str(error), code=str(error)))
        except ExecutionError as error:
            return Run(failure=Failure("crash", str(error)))

    def _blame(self, failure: Failure) -> Failure:
        """Raise if the machine is at fault."""
        # Warnings count: a build short of memory warns, drops tactics, then finds no implementation.
        lines = f"{failure.message}\n{self._library.log}".splitlines()
        runtime = self._runtime
        if line := next(filter(OUT_OF_MEMORY.search, lines), None):
            raise GpuMemoryError(f"{runtime.gpu} ran out of memory: {line}")
        if UNUSABLE_GPU.search(failure.message):
            raise MachineError(
                f"{runtime.name} {runtime.version} cannot use {runtime.gpu} (compute capability "
                f"{runtime.compute_capability}): {' '.join(failure.message.split())}"
            )
        # A tactic that faults during a build also ruins the process, and only a crash gets it replaced.
        if failure.verdict == "build_failure" and (error := self._gpu.lasting_error()):
            return Failure("crash", f"{error}\n{failure.message}", code=error)
        return failure

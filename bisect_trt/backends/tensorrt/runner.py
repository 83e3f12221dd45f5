"""The worker's side of the backend: start once, run jobs, and tell the engine's faults from the machine's."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from bisect_trt.backends.protocol import Failure, Job, Run
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.cuda import CudaError, Gpu, driver_version, import_driver
from bisect_trt.backends.tensorrt.installing import installed, tensorrt_command
from bisect_trt.backends.tensorrt.library import OUT_OF_MEMORY, Library, import_tensorrt
from bisect_trt.errors import BuildError, GpuMemoryError, InputError, MachineError, NoGpuError
from bisect_trt.settings import Runtime

_UNUSABLE_GPU = re.compile(
    r"cannot run on this GPU|(not support (this|the current)|unsupported|but got) compute capability"
    r"|SM ?\d+ is not supported by this TensorRT|driver version is insufficient|CUDA initialization failure",
    re.IGNORECASE,
)
_SMALL_WORKSPACE = re.compile(r"due to insufficient workspace|Exceeded mem budget")
# TensorRT for RTX uses TF32 whatever the builder's flag says, unless this is 0. Each build reads it anew.
_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"


@dataclass
class TensorRTRunner:
    # A key of TENSORRTS.
    name: str
    device: int = 0
    plugins: tuple[str, ...] = ()
    # Start even with no GPU, to build only. The Runtime then names none.
    may_lack_gpu: bool = False

    def start(self) -> Runtime:
        if self.name not in installed():
            raise NoGpuError(f"{self.name} is not installed: {tensorrt_command(self.name)}")
        self._caches, self._users_override = Caches(), os.environ.get(_TF32_OVERRIDE)
        # The serialised engine of the last job, by its series.
        self._plans: dict[str, Any] = {}
        self._gpu: Gpu | None = None
        try:
            self._runtime = self._start_on_gpu()
        except NoGpuError:
            with suppress(MachineError):
                if self.may_lack_gpu:
                    trt = import_tensorrt(self.name)
                    self._library = Library(self.name, trt, self.plugins, has_gpu=False)
                    self._runtime = Runtime(self.name, trt.__version__)
                    return self._runtime
            raise
        return self._runtime

    def _start_on_gpu(self) -> Runtime:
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
        capability = ".".join(map(str, gpu.compute_capability))
        return Runtime(self.name, trt.__version__, gpu.name, capability, driver_version(), gpu.cuda_version)

    def run(self, job: Job) -> Run:
        self._library.log.clear()
        os.environ.pop(_TF32_OVERRIDE, None)
        if override := self._users_override if job.saved else None if job.settings.tf32 else "0":
            os.environ[_TF32_OVERRIDE] = override
        # In two steps, so that no traceback still holds the engine when a machine error is raised.
        run = self._attempt(job)
        failure = run.failure and self._blame(run.failure, job)
        is_last = bool(self._gpu and self._gpu.lasting_error())
        return replace(run, failure=failure, log=str(self._library.log), ends_process=is_last)

    def _attempt(self, job: Job) -> Run:
        from bisect_trt.backends.tensorrt.build import build_plan
        from bisect_trt.backends.tensorrt.context import ExecutionError
        from bisect_trt.backends.tensorrt.execute import run_engine
        from bisect_trt.backends.tensorrt.saved import check_fit, input_ranges, load_engine, read_plan

        library, gpu, plan = self._library, self._gpu, None
        kernels = self._caches if job.reuse_caches else None
        try:
            if gpu:
                gpu.make_current()
            if job.saved:
                engine = load_engine(library, plan := read_plan(job.saved), job.saved)
                if not job.execute:
                    return Run(profile=input_ranges(library.trt, engine))
                profile = check_fit(library.trt, engine, (job.feeds, *job.more_feeds))
                job = replace(job, settings=replace(job.settings, profile=profile))
            else:
                has_bf16 = not gpu or gpu.compute_capability >= (8, 0)
                tactics = None if job.retimed else self._caches
                plan = self._plans.get(job.series) or build_plan(library, job, tactics, has_bf16=has_bf16)
                self._plans = {job.series: plan} if job.series else {}
            if not (job.execute and gpu):
                return Run()
            if not job.saved:
                engine = library.log.require(library.runtime.deserialize_cuda_engine(plan), "load the engine")
            run = run_engine(library, gpu, engine, plan.nbytes, job, kernels)
            return replace(run, profile=job.settings.profile)
        except BuildError as error:
            return Run(failure=Failure("build_failure", str(error), is_from_builder=plan is None))
        except CudaError as error:
            return Run(failure=Failure("crash", str(error), code=str(error)))
        except ExecutionError as error:
            return Run(failure=Failure("crash", str(error)))

    def _blame(self, failure: Failure, job: Job) -> Failure:
        """Raise if the machine or the user's limit is at fault."""
        runtime, lines = self._runtime, failure.message.splitlines()
        too_small = next(filter(_SMALL_WORKSPACE.search, lines), None)
        if too_small and (limit := job.settings.workspace_mib) is not None:
            # A marked or cured engine may need more than the user's own, and is then simply not to be had.
            if not job.thorough:
                return failure
            raise InputError(f"The engine needs a --workspace of more than {limit} MiB: {too_small}")
        # A builder that was denied memory drops tactics. That is the reason only if it gives no other.
        if all("Could not find any implementation" in line for line in lines):
            lines += self._library.log.denied_memory
        if line := too_small or next(filter(OUT_OF_MEMORY.search, lines), None):
            raise GpuMemoryError(f"{runtime.gpu or 'The builder'} ran out of memory: {line}")
        if self._gpu and _UNUSABLE_GPU.search(failure.message):
            raise MachineError(
                f"{runtime.name} {runtime.version} cannot use {runtime.gpu} (compute capability "
                f"{runtime.compute_capability}): {' '.join(failure.message.split())}"
            )
        # A tactic that faults during a build also ruins the process, and only a crash gets it replaced.
        if failure.verdict == "build_failure" and self._gpu and (error := self._gpu.lasting_error()):
            return Failure("crash", f"{error}\n{failure.message}", code=error)
        return failure

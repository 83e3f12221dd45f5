"""Running an engine in each of the ways that can change its results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bisect_trt.backends.protocol import Job, Run
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.context import Context, ExecutionError
from bisect_trt.backends.tensorrt.cuda import CudaError, Gpu
from bisect_trt.backends.tensorrt.inspector import engine_layers, listen_for_debug_tensors
from bisect_trt.backends.tensorrt.library import Library
from bisect_trt.backends.tensorrt.memory import Memory
from bisect_trt.backends.turns import are_same, joined, other_feeds
from bisect_trt.races import AFTER_OTHER_INPUTS, FALLBACK, PROBE_EXECUTIONS, SPECIALISED, VERDICT_EXECUTIONS
from bisect_trt.tensors.spec import Tensors

# Executions of a race may all differ, and each one that is returned has to be judged.
_MOST_VARIANTS = 3
# The latency is that of the quickest execution. A few more are spread out in time, so that some fall after
# those of another worker, which would share the GPU.
_TIMED, _PAUSE_SECONDS = 8, 0.008
# Larger outputs take longer to copy back than the engine takes to run.
_SMALL_OUTPUT_BYTES = 4 << 20
# A kernel cache is kept only for an engine this small, since it may hold the weights on the GPU.
_SMALL_ENGINE_BYTES = 32 << 20


def run_engine(library: Library, gpu: Gpu, engine: Any, size: int, job: Job, caches: Caches | None) -> Run:
    """`size` is that of the serialised engine."""
    if not library.is_rtx:
        return _run_in_new_context(library, gpu, engine, job)

    def run_with(strategy: str, job: Job) -> Run:
        with _runtime_config(library, engine, strategy, job, caches, size <= _SMALL_ENGINE_BYTES) as config:
            return _run_in_new_context(library, gpu, engine, job, config)

    if job.inspect or all(each.min == each.max for each in job.settings.profile):
        return run_with("EAGER", job)
    # By default a shape runs fallback kernels until its own are compiled, so users get the results of both.
    fallback = run_with("NONE", replace(job, timed=False, varied=None))
    specialised = run_with("EAGER", job)

    def both(own: Run, other: Run) -> Run:
        return joined(replace(own, condition=SPECIALISED), replace(other, condition=FALLBACK, more=()))

    return replace(both(specialised, fallback), more=tuple(map(both, specialised.more, fallback.more)))


@contextmanager
def _runtime_config(
    library: Library, engine: Any, strategy: str, job: Job, caches: Caches | None, is_small: bool
) -> Iterator[Any]:
    trt, config = library.trt, engine.create_runtime_config()
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, strategy)
    if caches is None:
        yield config
        return
    config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    with caches.open(
        job, config.create_runtime_cache, lambda cache, more: cache.deserialize(more), keep=is_small
    ) as kernels:
        config.set_runtime_cache(kernels)
        yield config


def _run_in_new_context(library: Library, gpu: Gpu, engine: Any, job: Job, *runtime_config: Any) -> Run:
    """The context ends with this call, so the engine, the config and the cache all outlive it."""
    native = library.log.require(engine.create_execution_context(*runtime_config), "create a context")
    with Memory(gpu) as memory:
        listener = listen_for_debug_tensors(library, native, memory) if job.inspect else None
        context = Context(library, engine, native, memory)
        if library.is_rtx and job.reuse_caches:
            context.supply_scratch()
        context.feed(job.feeds)
        outputs, *others = _distinct_results(context, job)
        run = Run(outputs, other_outputs=tuple(others))
        if job.inspect:
            layers = engine_layers(library, engine, native)
            return replace(run, layers=layers, debug_tensors=listener.tensors if listener else {})
        # The first execution loads the kernels, so it says nothing of the engine's speed.
        for _ in range(_TIMED if job.timed else 0):
            time.sleep(0 if job.thorough and len(context.latencies) > _TIMED else _PAUSE_SECONDS)
            context.execute()
        run = replace(run, latency=min(context.latencies) if job.timed else None)
        run = replace(run, more=tuple(Run(context.results_for(feeds)) for feeds in job.more_feeds))
        # Last, since nothing else can run if the other inputs ruin the process.
        if job.varied is not None and _survives_other_inputs(context, job.feeds, job.varied):
            return joined(run, Run(context.results_for(job.feeds), condition=AFTER_OTHER_INPUTS))
        return run


def _distinct_results(context: Context, job: Job) -> list[Tensors]:
    """The outputs of the first execution, and of later ones that differ."""
    variants: list[Tensors] = []
    for _ in (VERDICT_EXECUTIONS if job.thorough else PROBE_EXECUTIONS).turns():
        context.clear_scratch()
        results = context.results()
        if not any(are_same(results, known) for known in variants):
            variants.append(results)
        is_small = sum(array.nbytes for array in results.values()) < _SMALL_OUTPUT_BYTES
        if len(variants) == _MOST_VARIANTS or job.inspect or not (job.reuse_caches and is_small):
            break
    return variants


def _survives_other_inputs(context: Context, feeds: Tensors, varied: tuple[str, ...]) -> bool:
    """They are our own and have no reference, so a failure on them is not held against the engine."""
    try:
        context.feed(other_feeds(feeds, varied))
        context.execute()
    except (CudaError, ExecutionError):
        return False
    return True

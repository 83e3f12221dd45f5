"""From a serialised model to a serialised engine."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from bisect_trt.backends.protocol import Job
from bisect_trt.backends.tensorrt.bindings import feed_for, feed_name
from bisect_trt.backends.tensorrt.caches import Caches
from bisect_trt.backends.tensorrt.inspector import onnx_nodes
from bisect_trt.backends.tensorrt.library import Library, import_tensorrt
from bisect_trt.errors import BuildError, InputError, MachineError
from bisect_trt.settings import Profile, Settings
from bisect_trt.tensors.spec import Tensors


def build_plan(library: Library, job: Job, caches: Caches | None = None, *, has_bf16: bool = True) -> Any:
    """Return the serialised engine, or raise BuildError."""
    trt, builder = library.trt, library.builder
    network = _create_network(library, job.settings)
    parser = trt.OnnxParser(network, library.logger)
    # The file need not exist: the parser looks for external data beside it.
    parsed = parser.parse(job.model, str(Path(job.folder).absolute() / "model.onnx"))
    if not has_bf16 and (job.settings.weak_precision == "bf16" or _uses_bf16(trt, network)):
        raise MachineError("bf16 needs a GPU of compute capability 8.0 or later")
    if not parsed:
        errors = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BuildError(
            library.log.relevant(errors) or library.log.errors() or "The model could not be parsed"
        )

    config = _create_config(library, job.settings)
    _add_profile(builder, network, config, job.feeds, job.settings.profile)
    if job.settings.typing == "weak" and job.keep_fp32:
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        _keep_in_fp32(trt, network, set(job.keep_fp32))
    if job.inspect:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if hasattr(network, "mark_unfused_tensors_as_debug_tensors"):
            network.mark_unfused_tensors_as_debug_tensors()
    with ExitStack() as stack:
        # RTX times no tactics, and a timing cache would make its build need a GPU.
        if caches is not None and not library.is_rtx:
            # The cache may go upstream, so it holds timings alone, and no code compiled for the user's model.
            config.set_flag(trt.BuilderFlag.DISABLE_COMPILATION_CACHE)
            create = config.create_timing_cache
            opened = caches.open(
                job, lambda: create(b""), lambda cache, more: cache.combine(create(more), False), decides=True
            )
            config.set_timing_cache(stack.enter_context(opened), False)
        return library.log.require(builder.build_serialized_network(network, config), "build the engine")


def build_error(
    model: bytes, folder: str = ".", feeds: Tensors | None = None, settings: Settings | None = None
) -> str | None:
    """Why TensorRT for RTX does not build the model, or None if it does. Needs no GPU.

    It builds in this process. Only dynamic and shape-tensor inputs need feeds.
    """
    library = _rtx()
    library.log.clear()
    try:
        build_plan(library, Job(model, folder, feeds or {}, settings or Settings()))
    except BuildError as error:
        return str(error)
    return None


@cache
def _rtx() -> Library:
    return Library("tensorrt-rtx", import_tensorrt("tensorrt-rtx"), has_gpu=False)


def _create_network(library: Library, settings: Settings) -> Any:
    strong = library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
    network = library.builder.create_network(1 << int(strong) if settings.typing == "strong" else 0)
    if settings.typing == "weak" and network.get_flag(strong):
        raise InputError("Only TensorRT 10 builds weakly typed engines")
    return network


def _create_config(library: Library, settings: Settings) -> Any:
    trt = library.trt
    config = library.builder.create_builder_config()
    if settings.tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.typing == "weak" and settings.weak_precision:
        config.set_flag(trt.BuilderFlag.FP16 if settings.weak_precision == "fp16" else trt.BuilderFlag.BF16)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mib << 20)
    return config


def _add_profile(builder: Any, network: Any, config: Any, feeds: Tensors, ranges: Profile) -> None:
    """Whatever the model leaves open and `ranges` leaves out is pinned to what is fed."""
    shapes = {each.input: (each.min, each.opt, each.max) for each in ranges}
    open_inputs = [tensor for tensor in _inputs(network) if tensor.is_shape_tensor or -1 in tensor.shape]
    if not open_inputs:
        return
    profile = builder.create_optimization_profile()
    for tensor in open_inputs:
        feed = feed_for(tensor.name, tuple(tensor.shape), feeds)
        try:
            if -1 in tensor.shape:
                profile.set_shape(tensor.name, *shapes.get(feed_name(tensor.name, feeds), [feed.shape] * 3))
            if tensor.is_shape_tensor:
                values = feed.astype("int64").reshape(-1).tolist()
                profile.set_shape_input(tensor.name, values, values, values)
        except (RuntimeError, TypeError) as error:  # TypeError: early versions of 10 take only 32 bits.
            raise BuildError(f"No optimisation profile fits the input '{tensor.name}': {error}") from None
    config.add_optimization_profile(profile)


def _keep_in_fp32(trt: Any, network: Any, nodes: set[str]) -> None:
    def holds_floats(tensor: Any) -> bool:
        return tensor is not None and tensor.dtype == trt.DataType.FLOAT and not tensor.is_shape_tensor

    for layer in _layers(network):
        # A node also becomes layers that work on shapes and indices, and a float type would fail their build.
        if nodes.isdisjoint(onnx_nodes(layer.metadata)) or layer.type == trt.LayerType.SHAPE:
            continue
        float_outputs = [index for index, tensor in enumerate(_outputs(layer)) if holds_floats(tensor)]
        if float_outputs or (layer.num_inputs and holds_floats(layer.get_input(0))):
            layer.precision = trt.DataType.FLOAT
        for index in float_outputs:
            layer.set_output_type(index, trt.DataType.FLOAT)


def _uses_bf16(trt: Any, network: Any) -> bool:
    tensors = _inputs(network) + [tensor for layer in _layers(network) for tensor in _outputs(layer)]
    return any(tensor is not None and tensor.dtype == trt.DataType.BF16 for tensor in tensors)


def _inputs(network: Any) -> list[Any]:
    return [network.get_input(index) for index in range(network.num_inputs)]


def _layers(network: Any) -> list[Any]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]

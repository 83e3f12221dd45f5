"""Runs the pipeline on a module's own operators, and puts the result in the module's terms."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import chain
from typing import Any, cast

import numpy as np
import onnx

from bisect_trt.backends.engine import Build
from bisect_trt.backends.pool import Pool
from bisect_trt.case.prepare import Workload
from bisect_trt.errors import InputError
from bisect_trt.graph.aten import count_calls, operator_of
from bisect_trt.graph.model import Graph, TensorType
from bisect_trt.graph.tracing import Traced, trace
from bisect_trt.options import Options
from bisect_trt.pipeline import diagnose_with_prefetching, run_pipeline
from bisect_trt.progress import Tracker
from bisect_trt.result import Cure, Result
from bisect_trt.settings import Settings
from bisect_trt.state import RunState
from bisect_trt.text import count, few_names
from bisect_trt.torch_route.compile_options import compilation_of, lowered_by_compiler
from bisect_trt.torch_route.through_onnx import shows_through_onnx
from bisect_trt.torch_route.workload import TorchModel, TorchWorkload

_FLOAT_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


def run_on_operators(
    source: Any, inputs: Any, options: Options, workers: Pool | None, tracker: Tracker
) -> Result:
    compilation = compilation_of(options)
    if lowered := lowered_by_compiler(compilation):
        if options.precision not in (None, lowered):
            raise InputError(
                f"The compile options ask for {lowered}, and the precision is {options.precision}."
            )
        options = replace(options, precision=lowered, strongly_typed=False)
    float_type = None if lowered else _FLOAT_TYPES.get(options.precision or "")
    traced = trace(source, inputs, options.trust_pt2, options.shapes, float_type)
    model = TorchModel.of(traced)
    options = replace(options, keep_fp32=list(chain(*map(model.nodes_named, options.keep_fp32))), shapes={})
    device = _device(traced, options)

    def steps(plain: Workload, state: RunState) -> Result:
        own = cast(TorchModel, plain.model)
        # Each shape gets a module of its own, so no range of them is to be tried.
        specs = tuple(replace(spec, shape=own.graph.types[spec.name].shape) for spec in own.specs)
        given = {each.name: getattr(plain, each.name) for each in fields(plain)}
        given |= {"model": replace(own, specs=specs), "inputs_made_up": traced.inputs_made_up}
        workload = TorchWorkload(
            **given,
            compilation=replace(compilation, device=device, calls=count_calls(own.graph)),
            is_weak=bool(lowered),
        )
        _check_the_call(workload, state)
        result = _in_own_terms(diagnose_with_prefetching(workload, state), own)
        findings = (
            replace(each, through_onnx=shows_through_onnx(result, each, state)) for each in result.findings
        )
        return replace(result, findings=tuple(findings))

    return run_pipeline(model, traced.samples, RunState.open(options, workers, tracker), steps)


def _device(traced: Traced, options: Options) -> str:
    """A function of the user's gets the module where the user has it."""
    if options.compile is None:
        return f"cuda:{options.device}"
    values = (node.meta.get("val") for node in traced.program.graph.find_nodes(op="placeholder"))
    return max((str(value.device) for value in values if hasattr(value, "device")), default="cpu")


def _check_the_call(workload: TorchWorkload, state: RunState) -> None:
    """A compiler that fails in the same way on a module with no operators was called wrongly."""
    feeds = {"x": np.zeros(2, np.float32)}
    empty = Graph((), ("x",), ("x",), {}, {"x": TensorType.of(feeds["x"])}, {"": 22})
    settings = Settings(compilation=workload.compilation)
    if failure := state.engine.run(Build(empty, feeds, settings), execute=False).failure:
        whole = workload.case(workload.samples[0], state.options.precision).as_given
        if state.engine.run(whole.build, execute=False).failure == failure:
            raise InputError(
                f"The compiler fails whatever the module, so check its options. {failure.message}"
            )


def _in_own_terms(result: Result, model: TorchModel) -> Result:
    operators, sources = {node.name: operator_of(node) for node in model.graph.nodes}, model.program.sources
    is_untested = result.verdict == "healthy" and result.partition and not result.partition.engines
    return replace(
        result,
        verdict="untested" if is_untested else result.verdict,
        findings=tuple(
            replace(each, op_type=operators[each.node], source=sources.get(each.node))
            for each in result.findings
        ),
        tensors=tuple(replace(row, op_type=operators.get(row.node, row.op_type)) for row in result.tensors),
        cure=result.cure and _placed(result.cure, sources),
        notes=(*_notes(result, model), *result.notes),
    )


def _placed(cure: Cure, sources: dict[str, str]) -> Cure:
    lines = dict.fromkeys(sources[name] for name in cure.keep_fp32 if name in sources)
    # A cure that lies wholly in the compiler's arguments needs no copy of the weights.
    if not (cure.keep_fp32 or cure.mark_outputs):
        return replace(cure, model=onnx.ModelProto(graph=onnx.GraphProto(name="unchanged")))
    return replace(cure, sources=tuple(lines))


def _notes(result: Result, model: TorchModel) -> Iterator[str]:
    if (partition := result.partition) and not partition.engines:
        yield (
            "Torch-TensorRT left the whole module to PyTorch, so no engine was tested. It does that with "
            "fewer operators than min_block_size, which is 5 unless you pass another."
        )
    elif partition and partition.left_to_torch:
        calls = count(sum(partition.left_to_torch.values()), "call")
        yield (
            f"Beside {count(partition.engines, 'engine')}, {calls} ran in PyTorch and did not test "
            f"TensorRT: {few_names(list(partition.left_to_torch))}."
        )
    if any(None in (spec.shape or ()) for spec in model.specs):
        yield "Each shape of the inputs was compiled on its own. An engine with dynamic axes was not tested."

"""Gives a model other inputs and outputs than its own."""

from collections.abc import Sequence
from dataclasses import replace

from bisect_trt.errors import InputError
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.infer import infer_types
from bisect_trt.graph.load import Model
from bisect_trt.graph.model import Graph, TensorType
from bisect_trt.tensors.refusal import closest_name_hint, quoted
from bisect_trt.tensors.spec import InputSpec, Tensors


def ending_at(model: Model, outputs: Sequence[str], fed: Tensors | None = None) -> Model:
    """Only what `outputs` need. The tensors that `fed` has examples of become inputs."""
    whole, fed = infer_types(model.graph), fed or {}
    for name in outputs:
        _check_output(whole, name)
    live = part(model.graph, ancestors(whole, outputs, stop=fed), outputs)
    specs = [InputSpec(name, fed[name].dtype, None) for name in live.inputs if name in fed]
    added = {name: TensorType(whole.dtype(name)) for name in outputs}
    added |= {spec.name: TensorType(TensorType.of(fed[spec.name]).dtype) for spec in specs}
    inputs = (*whole.inputs, *(spec.name for spec in specs))
    ends = {name: whole.declared.get(name) or added[name] for name in (*inputs, *outputs)}
    declared = {name: kind for name, kind in whole.declared.items() if name not in whole.outputs} | ends
    graph = replace(live, inputs=inputs, declared=declared, types={**live.types, **ends})
    return replace(model, graph=graph, specs=(*model.specs, *specs))


def _check_output(graph: Graph, name: str) -> None:
    if name in graph.tensors or name in graph.outputs:
        return
    if any(name in node.writes for node in graph.at_any_depth.values()):
        raise InputError(f"{quoted(name)} lies in a body or is no tensor, so no engine can return it.")
    hint = closest_name_hint(name, graph.tensors)
    if name in graph.position:
        hint = f"; the node of that name writes {quoted(graph.node(name).writes[0])}"
    raise InputError(f"No node that the model's outputs need writes a tensor {quoted(name)}{hint}.")

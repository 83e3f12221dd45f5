"""Names a cure's nodes as ModelOpt's AutoCast will know them, which is after it has changed the graph."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import Path

import onnx

from bisect_trt.graph.model import Graph, all_nodes
from bisect_trt.graph.ops import QUANTIZERS
from bisect_trt.report.patterns import patterns_for
from bisect_trt.result import Cure

# AutoCast converts a model that is older, with a library that names nodes in its own way.
_LEAST_OPSET = {"fp16": 13, "bf16": 22}
# It fuses these into one node, which it names after the first. The last is optional.
_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add")


def autocast_patterns(
    cure: Cure, graph: Graph, pinned: Collection[str], file: Path | None, precision: str
) -> tuple[str, ...]:
    """For `--nodes_to_exclude` on the fp32 model in `file`. Empty where AutoCast cannot give the cure.

    `graph` is what was tested, and `pinned` are its nodes that were in fp32 before any cure.
    """
    is_more = cure.mark_outputs or cure.rewritten or cure.settings or cure.profile is not None
    if is_more or not cure.keep_fp32 or precision not in _LEAST_OPSET:
        return ()
    if not (file and file.suffix.lower() == ".onnx" and file.is_file()):
        return ()
    model = onnx.load_model(file, load_external_data=False)
    nodes = list(model.graph.node)
    # It would have to run other operators on made-up inputs, and it casts Q/DQ by rules of its own.
    if model.functions or any(
        node.domain not in ("", "ai.onnx") or node.op_type in QUANTIZERS for node in nodes
    ):
        return ()
    places = _places(graph, nodes)
    if not places.keys() >= set(cure.keep_fp32):
        return ()
    kept = {place for name in (*cure.keep_fp32, *pinned) if (place := places.get(name)) is not None}
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    norms = list(_layer_norms(nodes))
    # Its fusion gives all unnamed layer norms the same weights.
    if max(Counter(nodes[norm[0]].name for norm in norms).values(), default=0) > 1:
        return ()
    are_foreseen = not norms and opset >= _LEAST_OPSET[precision]
    names = _as_autocast_names(nodes) if are_foreseen else [node.name for node in nodes]
    fused = {f"LayerNorm_{names[norm[0]]}": not kept.isdisjoint(norm) for norm in norms}
    wanted = [names[place] for place in sorted(kept) if names[place]] + list(filter(fused.get, fused))
    # Where the number in a name cannot be foreseen, every unnamed node of that operator is excluded.
    unnamed = {rf"(node_)?{nodes[place].op_type}_\d+$" for place in kept if not names[place]}
    return (*patterns_for(wanted, {*names, *fused}.difference(wanted)), *sorted(unnamed))


def _places(graph: Graph, nodes: Sequence[onnx.NodeProto]) -> dict[str, int | None]:
    """Where each node is among `nodes`, known by what it writes or else by its name.

    A 16-bit model has Casts that its fp32 original lacks, and they need no place. AutoCast knows no node
    of a body, so those take the place of the If or Loop that holds them.
    """
    by_tensor = {tensor: place for place, node in enumerate(nodes) for tensor in node.output}
    by_name = {node.name: place for place, node in enumerate(nodes)}
    places: dict[str, int | None] = {}
    for node in graph.nodes:
        found = (by_tensor.get(node.writes[0]), by_name.get(node.name))
        place = next((each for each in found if each is not None and nodes[each].op_type == node.op), None)
        if place is not None or node.op == "Cast":
            places |= {each.name: place for each in all_nodes([node])}
    return places


def _layer_norms(nodes: Sequence[onnx.NodeProto]) -> Iterator[list[int]]:
    """The places of the nodes that AutoCast may fuse. It reads only axes that are attributes."""
    reader = {(tensor, node.op_type): place for place, node in enumerate(nodes) for tensor in node.input}
    for start, node in enumerate(nodes):
        if node.op_type == _LAYER_NORM[0] and len(node.input) == 1:
            chain = [start]
            for op in _LAYER_NORM[1:]:
                if (place := reader.get((nodes[chain[-1]].output[0], op))) is None:
                    break
                chain.append(place)
            if len(chain) >= len(_LAYER_NORM) - 1:
                yield chain


def _as_autocast_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """It numbers unnamed nodes from the count of distinct names, and moves on only when a name is taken."""
    names = [node.name for node in nodes]
    taken = set(names)
    number = len(taken)
    for place, node in enumerate(nodes):
        if not node.name:
            number = next(free for free in count(number) if f"{node.op_type}_{free}" not in taken)
            names[place] = f"{node.op_type}_{number}"
            taken.add(names[place])
    return names

"""A reproducer as boxes and arrows, for the page to lay out."""

from typing import TypedDict

import onnx

from bisect_trt.graph.aten import shown_operator
from bisect_trt.result import Finding
from bisect_trt.text import brackets, printable, shorten

# A larger graph is slow to lay out and too tangled to read.
MOST_NODES = 80
_MOST_CHARACTERS = 34


class Box(TypedDict):
    # input, constant, node, cast, culprit or output
    kind: str
    name: str
    lines: list[str]


class Drawing(TypedDict):
    boxes: list[Box]
    edges: list[tuple[int, int]]


def draw(finding: Finding) -> Drawing | None:
    """None where there is no reproducer, or it is too large to draw."""
    reproducer = finding.reproducer
    if not reproducer or len(reproducer.model.graph.node) > MOST_NODES:
        return None
    graph = reproducer.model.graph
    types = _types(reproducer.model)
    constants = [tensor.name for tensor in graph.initializer]
    sources = {value.name: "input" for value in graph.input} | dict.fromkeys(constants, "constant")
    boxes = [_box(kind, name, [kind, name, types.get(name, "")]) for name, kind in sources.items()]
    made_by = {name: index for index, name in enumerate(sources)}
    edges = []
    for node in graph.node:
        edges += [(made_by[name], len(boxes)) for name in dict.fromkeys(node.input) if name in made_by]
        made_by |= {name: len(boxes) for name in node.output if name}
        shapes = [types.get(name, "") for name in node.output]
        if node.name == reproducer.node:
            boxes.append(_box("culprit", node.name, [f"{shown_operator(node)} (blamed)", node.name, *shapes]))
        elif node.op_type == "Cast" and node.name not in finding.nodes:
            boxes.append(_box("cast", node.name, [f"Cast {shapes[0]}"]))
        else:
            boxes.append(_box("node", node.name, [shown_operator(node), node.name, *shapes]))
    wrong = reproducer.mismatch.tensor if reproducer.mismatch else None
    for output in graph.output:
        if output.name in made_by:
            edges.append((made_by[output.name], len(boxes)))
        title = "output (wrong)" if output.name == wrong else "output"
        boxes.append(_box("output", output.name, [title, output.name, types.get(output.name, "")]))
    return Drawing(boxes=boxes, edges=edges)


def _box(kind: str, name: str, lines: list[str]) -> Box:
    shown = [shorten(printable(line), _MOST_CHARACTERS) for line in lines if line]
    return Box(kind=kind, name=printable(name), lines=shown)


def _types(model: onnx.ModelProto) -> dict[str, str]:
    """Each tensor's type and shape, as in float16[1, 8]."""

    def name_of(element_type: int) -> str:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type).name if element_type else "?"

    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = model.graph
    types = {tensor.name: name_of(tensor.data_type) + brackets(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        sizes = [axis.dim_value if axis.HasField("dim_value") else "?" for axis in tensor.shape.dim]
        types[value.name] = name_of(tensor.elem_type) + (brackets(sizes) if tensor.HasField("shape") else "")
    return types

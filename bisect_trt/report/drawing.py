"""Lays a reproducer out as boxes and arrows. Graphviz sees only sizes, so it needs no fonts."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx

from bisect_trt.report.text import brackets, printable, shorten
from bisect_trt.result import Reproducer

# A larger graph is slow to lay out and too tangled to read.
MOST_NODES = 80
_POINTS_PER_INCH = 72
# Of the 12 px monospace font that the page uses.
_CHARACTER_WIDTH, _LINE_HEIGHT = 7.3, 15
_MOST_CHARACTERS = 34


@dataclass
class Box:
    # input, constant, node, cast, culprit or output
    kind: str
    name: str
    lines: list[str]
    # Of the centre.
    x: float = 0
    y: float = 0

    def __post_init__(self) -> None:
        self.lines = [shorten(printable(line), _MOST_CHARACTERS) for line in self.lines if line]

    @property
    def width(self) -> float:
        return round(max(map(len, self.lines)) * _CHARACTER_WIDTH + 20)

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE_HEIGHT + 10


@dataclass
class Drawing:
    boxes: list[Box]
    # SVG path data.
    arrows: list[str] = field(default_factory=list)
    width: float = 0
    height: float = 0


def draw(reproducer: Reproducer) -> Drawing | None:
    """None where the graph is too large to draw."""
    if len(reproducer.model.graph.node) > MOST_NODES:
        return None
    return _lay_out(*_boxes_and_edges(reproducer))


def _boxes_and_edges(reproducer: Reproducer) -> tuple[list[Box], list[tuple[int, int]]]:
    graph = reproducer.model.graph
    types = _types(reproducer.model)
    constants = [tensor.name for tensor in graph.initializer]
    sources = {value.name: "input" for value in graph.input} | dict.fromkeys(constants, "constant")
    boxes = [Box(kind, name, [kind, name, types.get(name, "")]) for name, kind in sources.items()]
    made_by = {name: index for index, name in enumerate(sources)}
    edges = []
    for node in graph.node:
        edges += [(made_by[name], len(boxes)) for name in node.input if name in made_by]
        made_by |= {name: len(boxes) for name in node.output if name}
        shapes = [types.get(name, "") for name in node.output]
        if node.name == reproducer.node:
            boxes.append(Box("culprit", node.name, [f"{node.op_type} (blamed)", node.name, *shapes]))
        elif node.op_type == "Cast":
            boxes.append(Box("cast", node.name, [f"Cast {shapes[0]}"]))
        else:
            boxes.append(Box("node", node.name, [node.op_type, node.name, *shapes]))
    wrong = reproducer.mismatch.tensor if reproducer.mismatch else None
    for output in graph.output:
        if output.name in made_by:
            edges.append((made_by[output.name], len(boxes)))
        title = "output (wrong)" if output.name == wrong else "output"
        boxes.append(Box("output", output.name, [title, output.name, types.get(output.name, "")]))
    return boxes, edges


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


def _lay_out(boxes: list[Box], edges: list[tuple[int, int]]) -> Drawing:
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, strict=False, ranksep=0.3, nodesep=0.25)
    graph.node_attr.update(label="", shape="box", fixedsize="true")
    graph.edge_attr.update(arrowhead="none")
    for index, box in enumerate(boxes):
        graph.add_node(index, width=box.width / _POINTS_PER_INCH, height=box.height / _POINTS_PER_INCH)
    graph.add_edges_from(edges)
    drawing = Drawing(boxes)

    def point(x: str, y: str) -> tuple[float, float]:
        # Graphviz counts inches from the bottom, and SVG pixels from the top.
        return round(float(x) * _POINTS_PER_INCH, 1), round(drawing.height - float(y) * _POINTS_PER_INCH, 1)

    for line in graph.draw(format="plain", prog="dot").decode().splitlines():
        match line.split():
            case ["graph", _, width, height]:
                drawing.width, drawing.height = (round(float(n) * _POINTS_PER_INCH) for n in (width, height))
            case ["node", number, x, y, *_]:
                boxes[int(number)].x, boxes[int(number)].y = point(x, y)
            case ["edge", _, _, _, *spline, _, _]:
                start, *curve = (
                    "{},{}".format(*point(*xy)) for xy in zip(spline[::2], spline[1::2], strict=True)
                )
                drawing.arrows.append(f"M{start}C{' '.join(curve)}")
    return drawing

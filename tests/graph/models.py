"""Test graphs from ONNX's text syntax, and the graph that an engine would be given for one."""

import numpy as np
import onnx

import bisect_trt
from bisect_trt.case.case import Case
from bisect_trt.case.prepare import prepare
from bisect_trt.graph.export import to_model
from bisect_trt.options import Options

FLOAT, FLOAT16, BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
LOW = {"fp16": FLOAT16, "bf16": BFLOAT16}
PRECISIONS = ("fp32", "fp16", "bf16")
X = np.array([0.3, -1.7, 2.2, 4.1], np.float32)


def parse(text: str, opset: int = 17, **weights: np.ndarray) -> onnx.ModelProto:
    """Each node is named after its first result, in capitals."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    for node in nodes_of(model.graph):
        node.name = node.output[0].upper()
    return model


def nodes_of(graph: onnx.GraphProto):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def emulated(model, inputs=None, precision=None, **options) -> bisect_trt.Result:
    return bisect_trt.bisect(model, inputs, precision, "emulator", progress=False, **options)


def case_of(model, inputs=None, precision=None, **keywords) -> Case:
    workload = prepare(model, inputs, Options(precision, **keywords))
    return workload.case(workload.samples[0], precision)


def cast_model(model, inputs=None, precision=None, **options) -> onnx.ModelProto:
    """What the engine is given. It has passed onnx's checker."""
    cast = to_model(case_of(model, inputs, precision, **options).build.graph)
    onnx.checker.check_model(cast, full_check=True)
    return cast


def operand_types(model: onnx.ModelProto) -> dict[str, list[int]]:
    """By node name, as onnx works them out from the file alone."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    graphs = [graph, *(attribute.g for node in nodes_of(graph) for attribute in node.attribute)]
    values = (value for each in graphs for value in (*each.input, *each.value_info, *each.output))
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    return {node.name: [types[name] for name in node.input if name] for node in nodes_of(graph)}

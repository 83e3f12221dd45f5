"""Results made by hand, one of each kind that the reports show."""

import math
from dataclasses import replace

import numpy as np
import onnx

from bisect_trt.result import (
    Cure,
    Element,
    Finding,
    Mismatch,
    OutputRow,
    Reproducer,
    Result,
    Shrink,
    TensorRow,
    Tolerance,
)
from bisect_trt.settings import Runtime, Settings

MARKUP = "</script><img src=x onerror=alert(1)>"
AWKWARD = "[red]'a\"`b`$(id):smile:\x1b[2J\n\u202e"
AWKWARD_SHOWN = "[red]'a\"`b`$(id):smile:\\x1b[2J\\n\\u202e"
RTX = Runtime("tensorrt-rtx", "1.6.1", "NVIDIA H100", "9.0", "580.1", "13.0")
EMULATOR = Runtime("emulator")

_MISMATCH = Mismatch(
    "y",
    (2, 8),
    "float32",
    (2, 8),
    "float32",
    3,
    (Element((1, 4), 1.25, 0.0),),
    ((0.0,) * 8, (0, 0, 0, 1, 1, 1, 0, 0)),
)


def tensors(amount: int, culprit: str = "n3") -> tuple[TensorRow, ...]:
    return tuple(
        TensorRow(
            name=f"/encoder/block.{i // 40}/layer.0/SelfAttention/Add_{i}_output_0",
            node=culprit if i == 3 else f"/encoder/block.{i // 40}/layer.0/SelfAttention/Add_{i}",
            op_type="Pow" if i == 3 else "Add",
            dtype="float16",
            shape=(1, 12, 512),
            min_abs=1e-3 / (1 + i % 7),
            max_abs=1.2e6 if i == 3 else 10.0 * (1 + i % 11),
            emulator_error=1e-4 * math.sqrt(i),
            engine_error={3: math.inf, 4: math.nan, 5: None}.get(i, 1.5e-4 * math.sqrt(i)),
            replay_excess=0.1 + i % 5 / 10,
        )
        for i in range(amount)
    )


def reproducer(node: str = "n3", **changes: object) -> Reproducer:
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        minimal (float[2, 8] x) => (float[2, 8] y) <float16 two = {16384}> {
            half = Cast<to = 10>(x)
            square = Pow(half, two)
            ratio = Div(half, square)
            y = Cast<to = 1>(ratio)
        }""")
    for proto, name in zip(model.graph.node, ("in", node, "n4", "out"), strict=True):
        proto.name = name
    values = np.ones((2, 8), np.float32)
    history = (Shrink("start", 0, 24, 4096), Shrink("nodes", 4, 6, 900), Shrink("nodes", 9, 2, 512))
    made = Reproducer(
        model=model,
        inputs={"x": values},
        expected={"y": values},
        tolerances={"y": Tolerance(0.01, 0.01)},
        node=node,
        mismatch=_MISMATCH,
        message=None,
        synthetic=True,
        anonymized=False,
        runs=1,
        failures=1,
        minimal=True,
        history=history,
    )
    return replace(made, **changes)


def finding(node: str = "n3", **changes: object) -> Finding:
    made = Finding(
        verdict="precision",
        cause="overflow",
        node=node,
        op_type="Pow",
        tensor="square",
        symptom=node,
        explanation="Its output reaches 1.2e6; fp16 ends at 65504.",
        nodes=(node, "n4"),
        verified=True,
        mismatch=_MISMATCH,
        reproducer=reproducer(node),
    )
    return replace(made, **changes)


def healthy(**changes: object) -> Result:
    rows = tuple(row for row in tensors(24) if row.op_type != "Pow")
    output = OutputRow("y", 0.0028, 0.0019, 0.012, Tolerance(0.03, 0.004))
    made = Result("healthy", "graph", "fp16", RTX, Settings(), 24, outputs=(output,), tensors=rows)
    return replace(made, fp32_file="graph.onnx", **changes)


def faulty(*findings: Finding, **changes: object) -> Result:
    first = findings[0]
    outputs = (OutputRow("y", 0.997, 0.997, 1.25, None),)
    made = healthy(verdict=first.verdict, findings=findings, outputs=outputs, tensors=tensors(24, first.node))
    return replace(made, **changes)


def cure(*nodes: str) -> Cure:
    return Cure(nodes, (), 0.0013, reproducer().model, autocast=tuple(f"{node}$" for node in nodes))


def overflow(node: str = "n3", **changes: object) -> Result:
    return faulty(finding(node), **{"cure": cure(node, "n4"), **changes})


def miscompile(**changes: object) -> Finding:
    explanation = "It gives 0 where 1.25 is right."
    return finding(
        **{"verdict": "miscompile", "cause": "wrong_values", "explanation": explanation, **changes}
    )


def hidden_by_marking(**changes: object) -> Result:
    """The last tensor is the output: off by 146 as the user builds the engine, and by 0.005 once marked."""
    *inner, last = healthy().tensors
    rows = (*inner, replace(last, name="y", engine_error=0.005))
    outputs = (OutputRow("y", 146.0, 0.004, 300.0, None),)
    return faulty(miscompile(node=inner[9].node, seen="unmarked"), tensors=rows, outputs=outputs, **changes)


def with_graph(nodes: dict[str, tuple[str, ...]]) -> Result:
    """Its reproducer has these Sum nodes, each with what it reads. The last is blamed."""
    *_, last = nodes
    inputs = dict.fromkeys(name for reads in nodes.values() for name in reads if name not in nodes)
    ends = [[onnx.helper.make_tensor_value_info(name, 1, (2, 8)) for name in end] for end in (inputs, [last])]
    sums = [onnx.helper.make_node("Sum", reads, [name], name) for name, reads in nodes.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph(sums, "sums", *ends))
    return faulty(miscompile(reproducer=reproducer(last, model=model)))


def eight_inputs() -> Result:
    return with_graph({"sum": tuple(f"/encoder/block.{i}/SelfAttention/Add_output_0" for i in range(8))})


def tangle(size: int) -> Result:
    """Each node reads a recent node, and either an earlier one or an input of its own."""
    random = np.random.default_rng(0)
    nodes = {"n0": ("x",)}
    for i in range(1, size):
        other = f"n{random.integers(max(0, i - 9), i)}" if i % 3 else f"/block.{i}/weight"
        nodes[f"n{i}"] = (f"n{random.integers(max(0, i - 2), i)}", other)
    return with_graph(nodes)


def long_names() -> Result:
    name = "/model/" + "vision_tower.encoder.layers.11.self_attn/" * 6 + "MatMul"
    rows = tuple(
        replace(row, name=f"{name}_{i}_output_0", node=f"{name}_{i}") for i, row in enumerate(tensors(24))
    )
    blamed = finding(rows[3].node, symptom=rows[6].node, repeats=(rows[9].node,))
    outputs = (OutputRow(rows[-1].name, 0.997, 0.997, 1.25, None),)
    return faulty(
        blamed,
        tensors=rows,
        outputs=outputs,
        cure=cure(rows[3].node),
        left_in_fp32={name: "it was asked for"},
    )


def build_failure(
    message: str = "Error Code 10: Internal Error\nCould not find any implementation",
) -> Result:
    failed = finding(
        verdict="build_failure",
        cause="build_failure",
        explanation=message.splitlines()[0],
        mismatch=None,
        reproducer=reproducer(mismatch=None, message=message),
    )
    return faulty(failed, outputs=())

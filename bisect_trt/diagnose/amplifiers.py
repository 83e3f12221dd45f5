"""How much error each node makes or amplifies by itself."""

from collections.abc import Container, Iterable
from functools import partial

import numpy as np
from onnx import TensorProto

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.diagnose.bound import OUTPUT_BOUND
from bisect_trt.diagnose.compare import as_numbers, distance, is_float, magnitudes
from bisect_trt.diagnose.replay import Replay, groups, with_operands
from bisect_trt.diagnose.subject import Subject
from bisect_trt.diagnose.survey import Survey
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.model import FLOAT, FLOAT_TYPES, Graph, Node
from bisect_trt.graph.ops import MOVES, QUANTIZERS, STEPS, is_random, is_step

# A node amplifies error if it makes that of its operands this many times larger.
AMPLIFICATION = 8


def find_own_errors(subject: Subject) -> dict[str, float]:
    """Each node's error when it starts from the reference's values, so that no fault hides a later one."""
    graph, errors = subject.graph, dict[str, float]()
    convert = partial(emulate, tf32=subject.target.settings.tf32)
    tensors = [name for name in subject.reference.types if not is_random(graph.producer[name], graph)]
    held = subject.target.format
    roundable = {
        name
        for name in tensors
        if graph.dtype(name) == FLOAT and graph.producer[name].name not in subject.target.pinned
    }
    for group in groups(graph, tensors):
        values = subject.reference.fetch(with_operands(graph, group, subject.reference.types))
        # A node in fp32 rounds nothing itself, but it amplifies what was rounded before it.
        given = {
            name: rounded(array, held.numpy) if name in roundable else array for name, array in values.items()
        }
        try:
            emulated = Replay(subject.typed, subject.feeds, given, group).runner(convert)()
        except ReferenceFailure:
            continue
        for name in group:
            node = graph.producer[name]
            is_smooth = node.op not in STEPS and is_float(values[name])
            if is_smooth or _loses_whole_numbers(subject, node):
                errors[node.name] = max(errors.get(node.name, 0), distance(emulated[name], values[name]).size)
    return errors


def leaps(graph: Graph, survey: Survey, outputs: Iterable[str], among: Container[str]) -> list[str]:
    """Those of `among` at which a small error, wherever it came from, leaps to one that ruins `outputs`."""

    def is_leap(node: Node) -> bool:
        operands = [survey.rows[name] for name in node.reads if name in survey.rows]
        # A wrong index or bool is a near tie that flipped.
        if node.op in MOVES or any(row.emulator_error and "float" not in row.dtype for row in operands):
            return False
        before = max((row.emulator_error for row in operands), default=0)
        after = max(
            (survey.rows[name].emulator_error for name in node.writes if name in survey.rows), default=0
        )
        return before <= OUTPUT_BOUND < after and after > AMPLIFICATION * before

    return [node.name for node in survey.ruined_path(graph, outputs) if node.name in among and is_leap(node)]


def choices(subject: Subject, own_errors: Container[str]) -> set[str]:
    """The integers and bools that a near tie can change."""
    graph = subject.graph
    ties = (
        name
        for node in graph.nodes
        if node.name not in own_errors and any(graph.dtype(name) in FLOAT_TYPES for name in node.reads)
        for name in node.writes
        if name not in subject.static
    )
    return {name for name in downstream(graph, ties) if graph.dtype(name) not in FLOAT_TYPES}


def is_tie(subject: Subject, node: Node) -> bool:
    """Whether the slightest rounding of its operands can move the node's result by a whole step."""
    if node.bodies or node.op in QUANTIZERS or subject.static.issuperset(node.writes):
        return False
    return is_step(subject.graph, node) and not _loses_whole_numbers(subject, node)


def _loses_whole_numbers(subject: Subject, node: Node) -> bool:
    """Otherwise, a step that lands on the other side is a near tie, which any rounding can flip."""
    if node.op in ("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "Sign", "TopK"):
        return False
    operands = subject.reference.fetch([name for name in node.reads if name in subject.reference.types])
    operands |= {name: subject.feeds[name] for name in node.reads if name in subject.feeds}
    held, is_comparison = subject.target.format, subject.graph.dtype(node.writes[0]) == TensorProto.BOOL
    coarse = (
        as_numbers(array)
        for array in operands.values()
        if is_float(array) and held.spacing(magnitudes(array)[1]) >= 0.5
    )
    # A comparison has a step only at its threshold, so it loses only what was a count or an id.
    return any(not is_comparison or np.array_equal(values, np.rint(values)) for values in coarse)

"""How much error each node makes or amplifies by itself."""

from collections.abc import Container, Iterable
from functools import partial

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.case.case import Case
from bisect_trt.case.choices import loses_whole_numbers
from bisect_trt.case.emulated import EmulatedRun
from bisect_trt.compare import OUTPUT_BOUND, distance
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.model import FLOAT, Graph, Node
from bisect_trt.graph.ops import MOVES, QUANTIZES, STEPS, is_random
from bisect_trt.judge.replay import Replay, groups, with_operands
from bisect_trt.tensors.dtypes import is_float

# A node amplifies error if it makes that of its operands this many times larger.
AMPLIFICATION = 8


def find_own_errors(case: Case) -> dict[str, float]:
    """Each node's error when it starts from the reference's values, so that no fault hides a later one."""
    graph, errors = case.graph, dict[str, float]()
    convert = partial(emulate, tf32=case.target.settings.tf32)
    tensors = [name for name in case.reference.types if not is_random(graph.producer[name], graph)]
    held = case.target.format
    roundable = {
        name
        for name in tensors
        if graph.dtype(name) == FLOAT and graph.producer[name].name not in case.target.pinned
    }
    for group in groups(graph, tensors):
        values = case.reference.fetch(with_operands(graph, group, case.reference.types))
        # A node in fp32 rounds nothing itself, but it amplifies what was rounded before it.
        given = {
            name: rounded(array, held.numpy) if name in roundable else array for name, array in values.items()
        }
        try:
            emulated = Replay(case.typed, case.feeds, given, group).runner(convert)()
        except ReferenceFailure:
            continue
        for name in group:
            node = graph.producer[name]
            is_smooth = node.op not in STEPS | QUANTIZES and is_float(values[name].dtype)
            if is_smooth or loses_whole_numbers(case, node):
                errors[node.name] = max(errors.get(node.name, 0), distance(emulated[name], values[name]).size)
    return errors


def leaps(graph: Graph, emulated: EmulatedRun, outputs: Iterable[str], among: Container[str]) -> list[str]:
    """Those of `among` at which a small error, wherever it came from, leaps to one that ruins `outputs`."""

    def is_leap(node: Node) -> bool:
        operands = [emulated.rows[name] for name in node.reads if name in emulated.rows]
        # A wrong index or bool is a near tie that flipped.
        if node.op in MOVES or any(row.emulator_error and "float" not in row.dtype for row in operands):
            return False
        before = max((row.emulator_error for row in operands), default=0)
        after = max(
            (emulated.rows[name].emulator_error for name in node.writes if name in emulated.rows), default=0
        )
        return before <= OUTPUT_BOUND < after and after > AMPLIFICATION * before

    return [
        node.name for node in emulated.ruined_path(graph, outputs) if node.name in among and is_leap(node)
    ]

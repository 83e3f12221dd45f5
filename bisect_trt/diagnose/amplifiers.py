"""How much error each node makes or amplifies by itself."""

from functools import partial

from bisect_trt.backends.emulator import emulate
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.diagnose.compare import distance, is_float, magnitudes
from bisect_trt.diagnose.replay import Replay, groups, with_operands
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.arrays import rounded
from bisect_trt.graph.model import FLOAT, Node
from bisect_trt.graph.ops import STEPS, is_random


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
            is_step = node.op in STEPS or not is_float(values[name])
            if not is_step or _loses_whole_numbers(subject, node):
                errors[node.name] = max(errors.get(node.name, 0), distance(emulated[name], values[name]).size)
    return errors


def _loses_whole_numbers(subject: Subject, node: Node) -> bool:
    """Otherwise, a step that lands on the other side is a near tie, which any rounding can flip."""
    if node.op in ("ArgMax", "ArgMin", "Hardmax", "Sign", "TopK"):
        return False
    operands = subject.reference.fetch([name for name in node.reads if name in subject.reference.types])
    operands |= {name: subject.feeds[name] for name in node.reads if name in subject.feeds}
    held = subject.target.format
    return any(is_float(array) and held.spacing(magnitudes(array)[1]) >= 0.5 for array in operands.values())

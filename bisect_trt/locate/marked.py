"""Looks inside the engine, by marking tensors as outputs and replaying each node."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.compare import distance
from bisect_trt.graph.cut import ancestors, parents, rings, sinks, strictly_downstream
from bisect_trt.graph.quantizers import can_be_returned
from bisect_trt.grouping import grouped
from bisect_trt.judge.judge import Deviation, judge, judge_run
from bisect_trt.judge.observation import MarkedRun
from bisect_trt.judge.replay import groups, with_operands
from bisect_trt.parallel import in_background, in_parallel
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Tensors

# A group that does not build is split this many times at most.
_SPLITS = 3
# The longest path through a normalisation that is spelled out in nodes.
_FUSED_DEPTH = 7


def run_marked(case: Case, state: RunState, unmarked: Future[Run]) -> MarkedRun:
    found, graph = MarkedRun(), case.graph

    def start(tensors: list[str], among: set[str], splits: int) -> Callable[[], None]:
        """Starts the build, and returns what waits for it and judges it."""
        marked = case.marking(with_operands(graph, tensors, among))
        return partial(
            look, tensors, among, splits, marked, in_background(lambda: state.engine.run(marked.build))
        )

    def look(tensors: list[str], among: set[str], splits: int, marked: Case, running: Future[Run]) -> None:
        run = running.result()
        if not run.failure:
            # The fault may be in one kind of kernel only, or show only after other inputs.
            run = judge_run(marked, run)[0] if run.otherwise else run
            judge_marked(found, marked, run.outputs, tensors, state)
        elif unmarked.result().failure or not splits:
            found.unseen += tensors
        else:
            # Engines fold shapes and constants away, and often cannot return them, so those go first.
            varying = [name for name in tensors if name not in case.static]
            half = len(tensors) // 2
            parts = [varying] if len(varying) < len(tensors) else [tensors[:half], tensors[half:]]
            found.unseen += (name for name in tensors if name in case.static)
            rest = among - case.static
            in_parallel(
                lambda part: start(part, rest, splits - (len(parts) > 1))(), filter(None, parts), state.jobs
            )

    returnable = [name for name in case.reference.types if can_be_returned(graph, name)]
    tensors = set(returnable)
    started: deque[Callable[[], None]] = deque()
    for group in groups(graph, returnable):
        started.append(start(group, tensors, _SPLITS))
        # One group is built while the last is judged. More would not fit in memory.
        if len(started) > 1:
            started.popleft()()
    while started:
        started.popleft()()
    found.deviations.sort(key=lambda each: graph.position[graph.producer[each.tensor].name])
    return found


def judge_marked(found: MarkedRun, case: Case, returned: Tensors, judged: list[str], state: RunState) -> None:
    """Adds to `found` what these of the returned tensors show."""
    judgement = judge(case, returned, judged)
    excused = set[str]()
    if state.engine.can.build and judgement.deviations:
        excused = _read_other_copies(case, returned, judgement.deviations, state.engine)
    # What is computed from a misshapen tensor cannot be replayed from it, so it only inherits the fault.
    misshapen = [each.tensor for each in judgement.deviations if each.cause == "wrong_shape"]
    blameless = excused | strictly_downstream(case.graph, misshapen)
    for deviation in judgement.deviations:
        if deviation.tensor not in blameless:
            found.deviations.append(deviation)
            found.marks[deviation.tensor] = list(returned)
    found.excess |= judgement.excess | dict.fromkeys(excused, 1.0)
    for name, expected in case.reference.fetch(judged).items():
        found.errors[name] = distance(returned[name], expected).error


def _read_other_copies(
    case: Case, returned: Tensors, deviations: Sequence[Deviation], engine: Engine
) -> set[str]:
    """The deviating tensors that are right as seen from further up, and right once fed their operands.

    An engine may compute a marked tensor twice: once to return it, and once inside a fused kernel. The node
    that reads it then fails its replay if the two copies were rounded differently, and is not wrong.
    """
    graph = case.graph
    wrong = [deviation.tensor for deviation in deviations]
    around = islice(rings(graph, (graph.producer[name].name for name in wrong), parents), _FUSED_DEPTH)
    fused = {name for ring in around for node in ring for name in graph.node(node).writes}.difference(wrong)
    further_up = {name: array for name, array in returned.items() if name not in fused}
    judgement = judge(case, further_up, wrong)
    cleared = (name for name in wrong if judgement.excess.get(name, math.inf) <= 1)
    by_operator = grouped(cleared, lambda name: graph.producer[name].op)
    return {
        name for names in by_operator.values() if _is_right_when_fed(case, names[0], engine) for name in names
    }


def _is_right_when_fed(case: Case, tensor: str, engine: Engine) -> bool:
    """With nothing above its node there is no second copy. All else stays, in case the fault needs it."""
    graph = case.graph
    above = {node.name for node in ancestors(graph, [tensor])} - {graph.producer[tensor].name}
    nodes = [node for node in graph.nodes if node.name not in above]
    outputs = [name for node in nodes for name in node.writes if name in graph.outputs]
    fed = case.cut(nodes, outputs + sinks(graph, nodes)) if above else None
    if not fed or (run := engine.run(fed.build)).failure:
        return False
    return not any(judge(fed, execution.outputs, [tensor]).deviations for execution in run.executions)

"""An engine may compute a marked tensor twice: once to return it, and once inside a fused kernel.

The node that reads it then fails its replay if the two copies were rounded differently, and is not wrong.
"""

from collections.abc import Sequence
from itertools import islice

from bisect_trt.backends.engine import Engine
from bisect_trt.diagnose.judge import Deviation, judge
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.cut import ancestors, parents, rings, sinks
from bisect_trt.grouping import grouped
from bisect_trt.tensors.spec import Tensors

# The longest path through a normalisation that is spelled out in nodes.
_FUSED_DEPTH = 7


def read_other_copies(
    subject: Subject, returned: Tensors, deviations: Sequence[Deviation], engine: Engine
) -> set[str]:
    """The deviating tensors that are right as seen from further up, and right once fed their operands."""
    graph = subject.graph
    wrong = [deviation.tensor for deviation in deviations]
    around = islice(rings(graph, (graph.producer[name].name for name in wrong), parents), _FUSED_DEPTH)
    fused = {name for ring in around for node in ring for name in graph.node(node).writes}.difference(wrong)
    further_up = {name: array for name, array in returned.items() if name not in fused}
    judgement = judge(subject, further_up, wrong)
    cleared = (name for name in wrong if judgement.excess.get(name, 2) <= 1)
    by_operator = grouped(cleared, lambda name: graph.producer[name].op)
    return {
        name
        for names in by_operator.values()
        if _is_right_when_fed(subject, names[0], engine)
        for name in names
    }


def _is_right_when_fed(subject: Subject, tensor: str, engine: Engine) -> bool:
    """With nothing above its node there is no second copy. All else stays, in case the fault needs it."""
    graph = subject.graph
    above = {node.name for node in ancestors(graph, [tensor])} - {graph.producer[tensor].name}
    nodes = [node for node in graph.nodes if node.name not in above]
    outputs = [name for node in nodes for name in node.writes if name in graph.outputs]
    fed = subject.cut(nodes, outputs + sinks(graph, nodes)) if above else None
    if not fed or (run := engine.run(fed.build)).failure:
        return False
    return not any(judge(fed, execution.outputs, [tensor]).deviations for execution in run.executions)

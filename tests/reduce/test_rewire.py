import pytest

from bisect_trt.graph.cut import downstream
from tests.planted import Planted
from tests.reduce.in_process import Builder, reduced


class Connected(Planted):
    """Spoils `node` while there is a path to it from each of `needs`."""

    def victims(self, graph):
        return [
            node
            for node in super().victims(graph)
            if all(downstream(graph, graph.node(name).writes).intersection(node.reads) for name in self.needs)
        ]


# From a tensor of 4 by 6, each through other shapes.
CHAINS = {
    "same_shape": lambda b, x: b.op("Relu", b.op("Add", b.op("Neg", x), b.weight(6))),
    "wider": lambda b, x: b.dense("b", b.dense("a", x, 6, 20), 20, 9),
    "transposed": lambda b, x: b.op("Tile", b.op("Transpose", x), b.ints(2, 1)),
    "other_rank": lambda b, x: b.op("Abs", b.op("Reshape", x, b.ints(2, 2, 6))),
    "two_results": lambda b, x: b.op("Concat", *b.split(x, [2, 4], 1)[::-1], axis=1),
}
SHAPES = {
    "same_shape": (4, 6),
    "wider": (4, 9),
    "transposed": (12, 4),
    "other_rank": (2, 2, 6),
    "two_results": (4, 6),
}
ENDS = {
    "Concat": lambda b, x, shape: b.add("last", "Concat", x, b.x(*shape), axis=0),
    "MatMul": lambda b, x, shape: b.add("last", "MatMul", x, b.weight(shape[-1], 5)),
    "Reshape": lambda b, x, shape: b.add("last", "Reshape", x, b.ints(*shape[::-1])),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("chain", CHAINS)
def test_the_nodes_between_two_that_matter_are_bypassed(chain, end):
    build = Builder()
    middle = CHAINS[chain](build, build.add("first", "Sin", build.x(4, 6)))
    case = build.model(ENDS[end](build, middle, SHAPES[chain]))
    assert reduced(case, Connected("last", ["first"])).findings[0].nodes == ("first", "last")


@pytest.mark.parametrize("op", ["Concat", "Sum", "Max"])
def test_spare_operands_go_and_the_weights_after_them_follow(op):
    build = Builder()
    operands = [build.add(f"branch_{index}", "Sin", build.x(3, 4)) for index in range(12)]
    joined = build.add("join", op, *operands, **({"axis": 1} if op == "Concat" else {}))
    case = build.model(build.add("last", "MatMul", joined, build.weight(48 if op == "Concat" else 4, 3)))
    finding = reduced(case, Connected("last", ["branch_7", "join"])).findings[0]
    assert finding.nodes == ("branch_7", "join", "last")
    assert len(finding.model.graph.node[1].input) == 2


def test_spare_outputs_go():
    build = Builder()
    parts = build.split(build.x(4, 6), [2, 2, 2], 1)
    case = build.model(*parts, build.add("last", "Neg", parts[1]))
    finding = reduced(case, Connected("last", ["Split_0"])).findings[0]
    assert [output.name for output in finding.model.graph.output] == ["last:0"]

"""One call of the user's engine: what it should have been fed, and what the user's code says it returned."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bisect_trt.backends.reference import Program
from bisect_trt.case.case import Case
from bisect_trt.case.prepare import Workload
from bisect_trt.compare import OUTPUT_BOUND, distance
from bisect_trt.graph.cast import widen
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.model import Graph, unused_name
from bisect_trt.judge.judge import Deviation, judge
from bisect_trt.locate.observe import as_bound
from bisect_trt.outside.likeness import is_unlike
from bisect_trt.settings import Precision
from bisect_trt.tensors.spec import Array, Tensors


@dataclass(frozen=True, eq=False)
class Call:
    workload: Workload
    index: int

    @cached_property
    def case(self) -> Case:
        return self.workload.case(self.workload.samples[self.index], self.workload.options.precision)

    @cached_property
    def saved(self) -> Tensors:
        """In the types and shapes that they were saved in."""
        tensors = self.workload.observed[self.index]
        return {name: tensors[name] for name in self.case.reference.types if name in tensors}

    @cached_property
    def outputs(self) -> Tensors:
        graph = self.case.graph
        return _bound(self.case, {name: self.saved[name] for name in graph.outputs if name in self.saved})

    @cached_property
    def wrong(self) -> dict[str, Deviation]:
        """The saved outputs that rounding does not explain, or that only near ties excuse."""
        case, expected = self.case, self.case.expected
        found = {each.tensor: each for each in judge(case, self.outputs).deviations}
        for name, actual in self.outputs.items():
            is_far = name not in found and distance(actual, expected[name]).error > OUTPUT_BOUND
            if is_far and is_unlike(case, name, actual, expected[name]):
                found[name] = Deviation(name, "wrong_values", actual, expected[name])
        # Only now, since the judge allows for more where it lacks the reference's inner tensors.
        case.reference.release()
        return found

    @property
    def is_precision_unknown(self) -> bool:
        return self.workload.options.precision is None and self.case.target.format is FP32

    def reference(self, feeds: Tensors) -> Tensors:
        """The fp32 outputs of other feeds of the same shapes. Raises ReferenceFailure."""
        graph, feeds = self._with_empty_rows(self.case.graph, feeds)
        program = self._program if graph is self.case.graph else Program(widen(graph), self.outputs)
        return program.run(feeds)

    def is_rounding(self, feeds: Tensors, returned: Tensors, precision: Precision | None = None) -> bool:
        """Whether a right engine could return this for these feeds. `precision` stands in for fp32."""
        case = self.case
        if precision and case.target.format is FP32:
            case = self.workload.case(case.feeds, precision)
        case = Case.of(*self._with_empty_rows(case.graph, feeds), case.target).marking(list(returned))
        return not judge(case, _bound(case, returned)).deviations

    def past_their_tables(self, feeds: Tensors) -> dict[str, int]:
        """The inputs with an id that their table lacks, each with the table's number of rows."""
        return {
            spec.name: rows
            for spec in self.workload.model.specs
            if (rows := spec.index_limit) and spec.name in feeds and spec.dtype in ("int32", "int64")
            if _is_outside(feeds[spec.name], rows).any()
        }

    @cached_property
    def _program(self) -> Program:
        return Program(widen(self.case.graph), self.outputs)

    def _with_empty_rows(self, graph: Graph, feeds: Tensors) -> tuple[Graph, Tensors]:
        """TensorRT's Gather gives zeros for an index past the table's end, where onnxruntime refuses it."""
        for name, rows in self.past_their_tables(feeds).items():
            feeds = feeds | {name: np.where(_is_outside(feeds[name], rows), rows, feeds[name] % rows)}
            graph = _with_an_empty_row(graph, name, rows)
        return graph, feeds


def _is_outside(ids: Array, rows: int) -> Array:
    return (ids < -rows) | (ids >= rows)


def _bound(case: Case, tensors: Tensors) -> Tensors:
    return {name: as_bound(array, case.build.graph.types[name]) for name, array in tensors.items()}


def _with_an_empty_row(graph: Graph, ids: str, rows: int) -> Graph:
    """At the end of each table of so many rows that `ids` are looked up in."""
    reached = downstream(graph, [ids])
    nodes, constants, types = list(graph.nodes), dict(graph.constants), dict(graph.types)
    for position, node in enumerate(graph.nodes):
        is_lookup = node.op == "Gather" and node.inputs[1] in reached and not node.attribute("axis", 0)
        if is_lookup and len(table := constants.get(node.inputs[0], np.zeros(0))) == rows:
            longer = unused_name(node.inputs[0], types)
            constants[longer] = np.concatenate([table, np.zeros_like(table[:1])])
            types[longer] = replace(types[node.inputs[0]], shape=constants[longer].shape)
            nodes[position] = node.reading({node.inputs[0]: longer})
    return replace(graph, nodes=tuple(nodes), constants=constants, types=types)

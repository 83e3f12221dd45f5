"""Each output's figures over all samples, gathered one sample at a time."""

from dataclasses import dataclass, replace

from bisect_trt.case.case import Case
from bisect_trt.case.choices import FEWEST_FLIPS, LARGE_SHARE
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.metrics import Metric, fitting_metric, is_cache
from bisect_trt.case.order import has_any_order
from bisect_trt.case.prepare import Workload
from bisect_trt.case.samples import Totals
from bisect_trt.case.tolerance import rejects_nonsense, tolerance_for
from bisect_trt.graph.cut import downstream
from bisect_trt.graph.formats import FP32, TF32_UNIT
from bisect_trt.judge.allowance import MARGIN
from bisect_trt.result import OutputRow, Tolerance
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Tensors


@dataclass
class _Output:
    row: OutputRow
    # The widest that any sample needs, and whether that sample shows it to be of any use.
    tolerance: Tolerance | None = None
    is_telling: bool = True


class Tally:
    def __init__(self, workload: Workload, first: Case, criterion: Criterion) -> None:
        target = first.target
        self._unit = TF32_UNIT if target.format is FP32 and target.settings.tf32 else target.format.unit
        names = [name for name in criterion.expected if name not in workload.unobserved]
        # Besides the user's, an output has the metric that fits it, which is only shown.
        shown = {
            name: [fitting_metric(first.graph, name, criterion.expected[name])]
            for name in names
            if not is_cache(name)
        }
        self.totals = Totals(shown | {name: each for name, each in workload.metrics.items() if name in names})
        self._outputs = {
            name: _Output(OutputRow(name, 0, 0, 0, None)) for name in sorted(names, key=is_cache)
        }
        graph = first.graph
        listed = [
            name for node in graph.nodes if has_any_order(node) and node.op != "TopK" for name in node.writes
        ]
        # Outputs that hold too few choices for one sample to show a large share of them changed.
        self._few_choices = {
            name
            for name, array in criterion.expected.items()
            if not is_float(array.dtype) and array.size < FEWEST_FLIPS / LARGE_SHARE
        } - downstream(graph, listed)
        # Each sample's own damage by the user's metrics, and then its error.
        self.ranks: dict[int, tuple[float, float]] = {}

    def add(
        self, index: int, criterion: Criterion, outputs: Tensors, emulated: Tensors | None = None
    ) -> None:
        """Only a sample that is observed in depth has `emulated` outputs."""
        errors = [0.0]
        for name in self._outputs.keys() & criterion.expected.keys():
            output, expected, actual = self._outputs[name], criterion.expected[name], outputs.get(name)
            row, found = output.row, criterion.distance(name, actual)
            errors.append(found.error)
            if found.error > row.error or found.max_abs > row.max_abs_error:
                row = replace(row, error=found.error, worst_sample=index) if found.error > row.error else row
                row = replace(row, max_abs_error=max(row.max_abs_error, found.max_abs))
            if emulated is not None:
                predicted = criterion.distance(name, emulated.get(name)).error
                row = replace(row, predicted_error=max(row.predicted_error, predicted))
            results = [each[name] for each in (outputs, emulated or {}) if name in each]
            tolerance = tolerance_for(expected, results, MARGIN * self._unit)
            if not output.tolerance or tolerance.atol > output.tolerance.atol:
                output.tolerance = tolerance
                output.is_telling = rejects_nonsense(tolerance, expected, criterion.parts(name))
            output.is_telling &= all(result.shape == expected.shape for result in results)
            output.row = row
        if index not in self.ranks:
            self.ranks[index] = self.totals.add(outputs, criterion.expected), max(errors)

    def bounded(self) -> Totals:
        """The user's metrics. Without one, so many changed choices over the set that they are a fault."""
        metrics: dict[str, list[Metric]] = {}
        for name, each in self.totals.metrics.items():
            changed, count = self.totals.sums[name][0]
            if each[0].bound is not None:
                metrics[name] = list(each)
            elif name in self._few_choices and len(self.ranks) > 1 and FEWEST_FLIPS <= changed <= count:
                metrics[name] = [replace(each[0], bound=1 - LARGE_SHARE)]
        totals = Totals(metrics)
        totals.sums = {name: self.totals.sums[name] for name in metrics}
        return totals

    def rows(self, is_faulty: bool) -> tuple[OutputRow, ...]:
        """Those that matter first."""
        return tuple(
            replace(
                each.row,
                tolerance=each.tolerance if each.is_telling and not is_faulty else None,
                scores=self.totals.scores(name),
            )
            for name, each in self._outputs.items()
            if each.tolerance
        )

"""How far quantizers with sound scales may move class scores and embeddings, whose tasks bear much noise."""

from dataclasses import replace

from bisect_trt.backends.reference import Program
from bisect_trt.case.case import Case
from bisect_trt.case.metrics import is_read_by_rank
from bisect_trt.case.prepare import Workload
from bisect_trt.case.repairs import Repairs
from bisect_trt.compare import OUTPUT_BOUND, as_numbers, extremes, rms
from bisect_trt.graph.cast import widen
from bisect_trt.graph.quantizers import quantizer_names
from bisect_trt.quantization.losses import own_losses
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Array, Tensors

# Other samples and engines have up to this many times the noise of the first.
_ROOM = 2
# Of the values' spread, which is a cosine of 0.95. MiniLM finds 95% of the same neighbours at 0.25, and 80%
# at 0.6.
_MOST_NOISE = 1 / 3


def with_noise_bounds(workload: Workload, case: Case, feeds: Tensors, state: RunState) -> Workload:
    """A wrong scale does not count as noise, so it widens no bound."""
    if not quantizer_names(case.graph) or workload.tolerance:
        return workload
    own = case.expected
    names = [name for name in own if name not in workload.metrics and is_read_by_rank(name, own[name])]
    if not names:
        return workload
    flawed = (e.name for e in own_losses(case, state) if e.flaw and e.flaw.kind not in ("noise", "outliers"))
    if repairs := Repairs(unquantized=tuple(flawed)):
        own = Program(widen(repairs.of_graph(case.graph)), names).run(case.feeds)
    criterion = workload.criterion(case, feeds)
    bounds = {
        name: min(_ROOM * criterion.size(name, own[name]), _MOST_NOISE * _spread(expected))
        for name, expected in criterion.expected.items()
        if name in names
    }
    return replace(workload, bounds={name: bound for name, bound in bounds.items() if bound > OUTPUT_BOUND})


def _spread(expected: Array) -> float:
    """As a share of the values' size. An offset that all scores share tells no class from another."""
    values, extreme = as_numbers(expected), extremes(expected)
    values = values if extreme is None else values[~extreme]
    return float(values.std()) / size if (size := rms(values)) else 0

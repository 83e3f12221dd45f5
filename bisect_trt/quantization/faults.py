"""From the quantizers at fault to findings, and to what their reproducers have to show."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.emulated import emulated_outputs
from bisect_trt.case.float_weights import stray_factor
from bisect_trt.case.scales import Scales
from bisect_trt.compare import OUTPUT_BOUND, allowance, outside
from bisect_trt.graph.cut import between, downstream
from bisect_trt.graph.quantizers import LAYOUT, find_quantizers, readers_of, with_whole_quantizers
from bisect_trt.grouping import grouped
from bisect_trt.judge.faults import Evidence, Fault
from bisect_trt.judge.judge import Deviation
from bisect_trt.judge.observation import Observation
from bisect_trt.parallel import Stopped
from bisect_trt.quantization.flaws import Kind
from bisect_trt.quantization.losses import OwnLoss, in_float, measure, own_losses
from bisect_trt.quantization.search import quantizer_search
from bisect_trt.result import Finding
from bisect_trt.state import RunState
from bisect_trt.tensors.spec import Tensors
from bisect_trt.text import count, number

# Made-up values may turn one of these flaws into another, but not into one of the rest.
_ALIKE: tuple[Kind, ...] = ("coarse", "outliers", "noise")
# So many flawed quantizers get a finding each, in their own numbers.
_MOST_APART = 4


@dataclass(frozen=True, kw_only=True)
class LostToQuantizer(Fault):
    quantizer: str
    kind: Kind
    # The size of the error against the float model that the one tensor in `marks` has to exceed.
    threshold: float
    # For weights that are stored as codes, how many times too large they come back.
    factor: float = 1

    def prepared(self, case: Case) -> Case | None:
        """Stored codes are made anew from the floats, which may be made up."""
        graph = case.graph
        quantizer = next((each for each in find_quantizers(graph) if each.name == self.quantizer), None)
        if not quantizer or self.marks[0] not in graph.outputs:
            return None
        if not quantizer.quantize and (scales := Scales.of(graph, quantizer)):
            codes = scales.codes_of(graph.originals[quantizer.source] * self.factor)
            graph = replace(graph, constants={**graph.constants, quantizer.source: codes})
            case = Case.of(graph, case.feeds, case.target)
        kind = _kind(next(measure(case, graph, [quantizer])))
        is_same = kind == self.kind or (kind in _ALIKE and self.kind in _ALIKE)
        return case if is_same and self.evidence(case, Run(emulated_outputs(case))) else None

    def expected(self, case: Case) -> Tensors:
        return in_float(case).expected

    def evidence(self, case: Case, run: Run) -> Evidence | None:
        name, floats = self.marks[0], in_float(case)
        actual, expected = run.outputs.get(name), floats.expected[name]
        criterion = Criterion.of(floats, {name: expected}, None)
        if actual is None or actual.shape != expected.shape or criterion.size(name, actual) <= self.threshold:
            return None
        allowed = allowance(expected, self.threshold)
        for part in criterion.parts(name):
            allowed[part.places] = allowance(expected.reshape(-1)[part.places], self.threshold)
        wrong = outside(actual, expected, allowed)
        return Evidence(run, Deviation(name, "quantization", actual, expected, wrong=wrong, allowed=allowed))


def quantization_faults(observation: Observation, state: RunState) -> Iterator[tuple[Finding, list[Fault]]]:
    """Many quantizers with the same flaw make one finding, at the one whose own error is largest."""
    if not (search := quantizer_search(observation, state)):
        return
    case = observation.case
    losses = own_losses(case, state)
    blamed: list[OwnLoss] = []
    with suppress(Stopped):
        blamed = [each for each in losses if each.name in search.culprits]
        if not search.is_cured:
            # All that is left are weights whose float values are not known.
            blamed += [each for each in losses if not each.quantizer.quantize and each.size is None]
    # The fault is certain. Where the search was stopped or found nothing, this is the best guess.
    blamed = blamed or losses[:1]
    # Beside a plain flaw, noise is not what to act on.
    flawed = [each for each in blamed if _kind(each) != "noise" or not each.flaw]
    is_few = 0 < len(flawed) <= _MOST_APART
    alike = grouped(flawed or blamed, lambda each: each.name if is_few else (_kind(each), not each.flaw))
    for loss, *others in alike.values():
        node = loss.quantizer.node
        text = loss.flaw.text if loss.flaw and loss.flaw.text else _without_a_flaw(loss, len(others))
        finding = Finding(
            "precision", "quantization", node.name, node.op, loss.quantizer.result, node.name, text,
            repeats=tuple(each.name for each in others),
            mismatch=observation.criterion.worst_output(
                observation.run.outputs, downstream(case.graph, node.writes)
            ),
        )  # fmt: skip
        yield finding, list(_faults(case, loss))


def _kind(loss: OwnLoss) -> Kind:
    return loss.flaw.kind if loss.flaw else "noise"


def _without_a_flaw(loss: OwnLoss, others: int) -> str:
    name = loss.quantizer.format
    if loss.size is None and not loss.quantizer.quantize:
        return (
            f"The outputs are past the bound with only the {name} weights quantized. Which of them does it "
            "is not known, since the reference does not hold the floats that they were made from."
        )
    if loss.size is None:
        return f"The outputs need this tensor more finely than {name} with its scale can hold it."
    more = f", and that of {count(others, 'other quantizer')}," * bool(others)
    return (
        f"No one scale is wrong: the noise of {name} builds up. This quantizer's error of "
        f"{number(loss.size, 2)}{more} takes the outputs past the bound."
    )


def _faults(case: Case, loss: OwnLoss) -> Iterator[Fault]:
    graph, quantizer = case.graph, loss.quantizer
    if not loss.size:
        return
    ends = [(quantizer.dequantizes[0], loss.size / 2)]
    if quantizer.is_weight:
        # An engine folds a weight that is only returned, so it is first shown through a node that reads it.
        readers = (node for node in readers_of(graph, quantizer) if node.op not in LAYOUT)
        ends[:0] = [(node, (loss.error or 0) / 4) for node in readers][:1]
    factor = 1.0
    if not quantizer.quantize and _kind(loss) == "mismatch" and (scales := Scales.of(graph, quantizer)):
        factor = stray_factor(scales, graph.constants[quantizer.source], graph.originals[quantizer.source])
    for node, threshold in ends:
        yield LostToQuantizer(
            quantizer=quantizer.name,
            kind=_kind(loss),
            threshold=float(f"{min(OUTPUT_BOUND, threshold):.2g}"),
            factor=float(f"{factor:.2g}"),
            nodes=graph.in_order(with_whole_quantizers(graph, between(graph, quantizer.name, node.name))),
            marks=node.writes[:1],
        )

"""The changes that can cure a model, and which to try for a fault of the engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from bisect_trt.case.case import Case
from bisect_trt.case.profile import with_other_opts
from bisect_trt.case.repairs import NO_REPAIRS, Repairs
from bisect_trt.graph.cut import adjacent
from bisect_trt.graph.formats import FP32
from bisect_trt.graph.rewrites import can_rewrite, rewritten
from bisect_trt.result import Cure, Finding
from bisect_trt.settings import Profile, Settings

# Each tensor that is tried as an output costs a build of the whole model.
_MOST_MARKS = 3
# The builder's default is 3. Higher levels try more kernels, and lower ones fuse less.
_OTHER_LEVELS = (5, 2, 1, 0)


@dataclass(frozen=True)
class Remedy:
    """As part of a cure, it changes the same place in every block, and is kept or dropped whole."""

    keep_fp32: tuple[str, ...] = ()
    mark_outputs: tuple[str, ...] = ()
    rewrite: tuple[str, ...] = ()
    settings: Settings | None = None
    profile: Profile | None = None
    repairs: Repairs = NO_REPAIRS

    @staticmethod
    def of(cure: Cure) -> "Remedy":
        repairs = Repairs(cure.rescaled, cure.unquantized)
        return Remedy(cure.keep_fp32, cure.mark_outputs, cure.rewritten, cure.settings, cure.profile, repairs)

    @staticmethod
    def joined(remedies: Sequence["Remedy"]) -> "Remedy":
        def union(parts: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for part in parts for name in part))

        return Remedy(
            union(each.keep_fp32 for each in remedies),
            union(each.mark_outputs for each in remedies),
            union(each.rewrite for each in remedies),
            next((each.settings for each in remedies if each.settings), None),
            next((each.profile for each in remedies if each.profile is not None), None),
            next((each.repairs for each in remedies if each.repairs), NO_REPAIRS),
        )

    def __call__(self, case: Case) -> Case:
        case = self.repairs.with_reference(case)
        if self.rewrite:
            case = case.with_graph(rewritten(case.graph, self.rewrite))
        if self.settings:
            settings = replace(self.settings, profile=case.target.settings.profile)
            case = replace(case, target=replace(case.target, settings=settings))
        # A case that is pinned stays so, since its shapes may lie outside the range.
        if self.profile is not None and case.target.settings.profile:
            case = case.with_profile(self.profile)
        marks = [name for name in self.mark_outputs if name in case.graph.producer]
        return case.keeping(self.keep_fp32).marking(marks)


def remedies_for(case: Case, faults: Sequence[Finding], has_settings: bool) -> Iterator[list[Remedy]]:
    """For all faults at once, those that cost the engine least first."""
    options = [list(_options(case, fault)) for fault in faults]
    last: list[Remedy] = []
    own = case.target.settings
    needs_profile = any(fault.reproducer and fault.reproducer.profile for fault in faults)
    if needs_profile:
        yield from ([Remedy(profile=other)] for other in with_other_opts(own.profile, case.feeds))
    if all(options):
        for level in zip_longest(*options):
            chosen = (option or fallback[-1] for option, fallback in zip(level, options, strict=True))
            yield (last := list(dict.fromkeys(remedy for option in chosen for remedy in option)))
    if needs_profile:
        yield [Remedy(profile=())]
    if has_settings:
        # Nodes in fp32 still take the kernels of the tensor cores while TF32 is allowed.
        if own.tf32 and last:
            yield [*last, Remedy(settings=replace(own, tf32=False))]
        for number in _OTHER_LEVELS:
            if number != own.optimization_level:
                yield [Remedy(settings=replace(own, optimization_level=number))]
    if case.target.format is not FP32:
        # Last of all, a start from which to drop every kind that is not needed.
        everything = [Remedy(keep_fp32=kind) for kind in case.sites.by_kind(case.node_names)]
        yield everything + [Remedy(settings=replace(own, tf32=False))] * (has_settings and own.tf32)


def _options(case: Case, fault: Finding) -> Iterator[list[Remedy]]:
    graph = case.graph

    def everywhere(node: str) -> tuple[str, ...]:
        """The node, and its like at each repeat."""
        if node == fault.node:
            return node, *fault.repeats
        return node, *(site[node] for site in fault.sites if node in site)

    def marking(tensor: str) -> Remedy:
        node = graph.producer[tensor]
        twins = (graph.node(name).outputs[node.outputs.index(tensor)] for name in everywhere(node.name))
        return Remedy(mark_outputs=tuple(name for name in twins if name and name not in graph.outputs))

    own = graph.in_order({fault.node, *fault.nodes})
    if nodes := [name for name in own if can_rewrite(graph, graph.node(name))]:
        twins = (
            [twin for twin in everywhere(name) if can_rewrite(graph, graph.node(twin))] for name in nodes
        )
        yield [Remedy(rewrite=tuple(each)) for each in twins]
    yield from ([remedy] for remedy in map(marking, fault.hidden_by[:_MOST_MARKS]) if remedy.mark_outputs)
    if case.target.format is not FP32:
        keeping = [Remedy(keep_fp32=everywhere(name)) for name in own]
        yield [Remedy(keep_fp32=everywhere(fault.node))]
        if len(own) > 1:
            yield keeping
        kept = Remedy.joined(keeping).keep_fp32
        around = {other.name for name in kept for other in adjacent(graph, graph.node(name))}.difference(kept)
        if around:
            yield keeping + [Remedy(keep_fp32=kind) for kind in case.sites.by_kind(around)]

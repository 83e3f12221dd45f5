"""A graph with one sample of inputs and a way to build it. The model and every candidate are one of these."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bisect_trt.backends.engine import Build
from bisect_trt.backends.reference import Program
from bisect_trt.case.profile import Extents, fitted
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.bodies import as_in_file
from bisect_trt.graph.cast import lower, raise_nodes, widen, with_boundary_casts
from bisect_trt.graph.cut import downstream, mark, part
from bisect_trt.graph.formats import FP32, Format
from bisect_trt.graph.model import LOW_TYPES, Graph, Node, TensorType
from bisect_trt.graph.open_axes import with_open_axes
from bisect_trt.graph.ops import shape_operands, shaped_by_values, static_tensors
from bisect_trt.graph.sites import Sites
from bisect_trt.settings import Profile, Settings
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Array, Tensors

# Past this, reference values are computed again when they are needed.
_HELD_BYTES = 2 << 30


@dataclass(frozen=True)
class Target:
    format: Format
    settings: Settings
    # The graph arrived in its 16-bit type, so it is not cast.
    is_typed: bool = False
    keep_fp32: frozenset[str] = frozenset()
    # Nodes that no engine would run in 16 bits, each with the reason.
    pinned: Mapping[str, str] = field(default_factory=dict)
    # False only where TF32 is known to be off. Some engines use it though their settings do not ask for it.
    may_use_tf32: bool = True

    @property
    def is_weak(self) -> bool:
        return self.settings.typing == "weak"


class Reference:
    """The fp32 value of every tensor."""

    def __init__(self, graph: Graph, feeds: Tensors) -> None:
        self._wide, self._feeds = widen(graph), feeds
        self._names = graph.tensors
        self.held: Tensors = {
            name: as_type(feeds[name], self._wide.types[name].numpy) for name in graph.inputs
        }
        self.types: dict[str, TensorType] = {}
        room, outputs = _HELD_BYTES, set(graph.outputs)
        for name, array in Program(self._wide, self._names).stream(feeds):
            if isinstance(array, np.ndarray):
                self.types[name] = TensorType(graph.dtype(name) or TensorType.of(array).dtype, array.shape)
                if array.nbytes <= room or name in outputs:
                    self.held[name] = array
                    room -= array.nbytes

    @cached_property
    def from_model(self) -> set[str]:
        """The tensors that no input's values have a say in."""
        return static_tensors(self._wide)

    def release(self) -> None:
        """Hold only the inputs and outputs from now on."""
        self.held = {name: self.held[name] for name in (*self._wide.inputs, *self._wide.outputs)}

    def fetch(self, names: Collection[str]) -> Tensors:
        missing = [name for name in names if name not in self.held]
        computed = Program(self._wide, missing).run(self._feeds) if missing else {}
        return {name: computed[name] if name in computed else self.held[name] for name in names}

    def stream(self) -> Iterator[tuple[str, Array]]:
        """Every tensor that a node writes, in order, without holding them all at once."""
        if self.held.keys() >= self.types.keys():
            return ((name, self.held[name]) for name in self.types)
        return Program(self._wide, self.types).stream(self._feeds)


@dataclass(frozen=True, eq=False)
class Case:
    # With the user's own nodes and names, and the shapes that the reference gave.
    graph: Graph
    feeds: Tensors
    target: Target
    reference: Reference
    # The model itself, where this is a copy that is fed the reference's results for the nodes listed next.
    whole: Case | None = None
    draws: tuple[str, ...] = ()
    ties: tuple[str, ...] = ()
    # Outputs that were added to look inside. The others are results, and are held to more.
    marked: frozenset[str] = frozenset()

    @staticmethod
    def of(graph: Graph, feeds: Tensors, target: Target) -> Case:
        """Runs the reference, or raises ReferenceFailure."""
        feeds = {name: feeds[name] for name in graph.inputs}
        reference = Reference(graph, feeds)
        case = Case(replace(graph, types={**graph.types, **reference.types}), feeds, target, reference)
        return case.with_profile(fitted(case.profile, feeds))

    @cached_property
    def typed(self) -> Graph:
        """The graph in the types that the engine holds its tensors in."""
        target, graph = self.target, self.graph
        if target.is_typed:
            graph = raise_nodes(graph, self.kept) if self.kept else graph
        # A weakly typed engine may lower what the model has in fp32, too.
        if target.format is FP32 or (target.is_typed and not target.is_weak):
            return graph
        return lower(graph, target.format.dtype, {*target.pinned, *self.kept}, target.is_weak)

    @cached_property
    def kept(self) -> tuple[str, ...]:
        """The nodes to keep in fp32. A name stands for all nodes that have it, and for their copies."""
        own = set(map(as_in_file, self.target.keep_fp32))
        return tuple(name for name in self.graph.at_any_depth if as_in_file(name) in own) if own else ()

    @cached_property
    def build(self) -> Build:
        target, graph = self.target, self.graph
        if not target.is_weak:
            graph = with_boundary_casts(self.typed)
        elif target.is_typed:
            graph = with_boundary_casts(raise_nodes(graph, self.kept))
        feeds = {name: as_type(array, graph.types[name].numpy) for name, array in self.feeds.items()}
        return Build(with_open_axes(graph, self.profile), feeds, target.settings, self.kept * target.is_weak)

    @property
    def profile(self) -> Profile:
        return self.target.settings.profile

    @cached_property
    def extents(self) -> Extents:
        return Extents(self.graph, self.feeds, self.profile)

    @cached_property
    def static(self) -> set[str]:
        return static_tensors(self.graph)

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.graph)

    @cached_property
    def low_nodes(self) -> set[str]:
        """The user's nodes that read or write a 16-bit tensor."""
        typed = self.typed
        nodes = (node for node in typed.nodes if node.name in self.graph.position)
        return {
            node.name
            for node in nodes
            if any(typed.dtype(name) in LOW_TYPES for name in (*node.reads, *node.writes))
        }

    @cached_property
    def behind_ties(self) -> set[str]:
        """The tensors that the choices in `ties` bear on, in the model itself."""
        graph = self.as_given.graph
        return downstream(graph, [name for node in self.ties for name in graph.node(node).writes])

    @cached_property
    def shaped_by_values(self) -> set[str]:
        return shaped_by_values(self.graph, self.static)

    def may_hold(self, name: str, array: Array) -> bool:
        """Whether a right engine could give the tensor this form. A near tie can change a length."""
        kind = self.graph.types[name]
        if is_text(array.dtype) != is_text(kind.numpy):
            return False
        return array.shape == kind.shape or (
            array.ndim == len(kind.shape or ()) and name in self.shaped_by_values
        )

    @property
    def key(self) -> Hashable:
        """Equal for variants of one case that are built alike, to cache answers by."""
        return (
            self.reference,
            self.graph.nodes,
            self.graph.outputs,
            self.target.format,
            self.target.keep_fp32,
            self.target.settings,
        )

    @property
    def as_given(self) -> Case:
        return self.whole or self

    @property
    def expected(self) -> Tensors:
        return self.reference.fetch(self.graph.outputs)

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(self.graph.position)

    def marking(self, tensors: Collection[str]) -> Case:
        added = set(tensors).difference(self.graph.outputs)
        return replace(self, graph=mark(self.graph, tensors), marked=self.marked | added) if added else self

    def values(self, names: Collection[str]) -> Tensors:
        """The reference's, whether they are computed, fed or constant."""
        constants = self.graph.constants
        computed = self.reference.fetch([name for name in names if name not in constants])
        return computed | {name: constants[name] for name in names if name in constants}

    def bound_feeds(self, feeds: Tensors) -> Tensors:
        """Another sample of the same shapes, as the engine is to be given it."""
        types = self.build.graph.types
        return {name: as_type(feeds.get(name, own), types[name].numpy) for name, own in self.feeds.items()}

    def with_feeds(self, feeds: Tensors) -> Case:
        """Another sample of the same shapes."""
        other = Case.of(self.graph, self.feeds | feeds, self.target)
        return replace(self, graph=other.graph, feeds=other.feeds, reference=other.reference)

    def with_graph(self, graph: Graph) -> Case:
        """Another way to compute the same outputs."""
        other = Case.of(graph, self.feeds, self.target)
        return replace(self, graph=other.graph, reference=other.reference)

    def keeping(self, nodes: Iterable[str]) -> Case:
        return replace(self, target=replace(self.target, keep_fp32=self.target.keep_fp32.union(nodes)))

    def with_profile(self, profile: Profile) -> Case:
        if profile == self.profile:
            return self
        return replace(
            self, target=replace(self.target, settings=replace(self.target.settings, profile=profile))
        )

    def in_fp32(self, tf32: bool = False) -> Case:
        settings = replace(self.target.settings, weak_precision=None, tf32=tf32)
        graph = replace(widen(self.graph), declared={}) if self.target.is_typed else self.graph
        return replace(self, graph=graph, target=Target(FP32, settings, pinned=self.target.pinned))

    def cut(self, nodes: Sequence[Node], outputs: Iterable[str]) -> Case | None:
        """These nodes alone, each cut edge holding its reference value. None where that is no tensor."""
        if measuring := self.extents.measuring(nodes):
            nodes = list(
                map(self.graph.node, self.graph.in_order({node.name for node in (*nodes, *measuring)}))
            )
        graph = part(self.graph, nodes, outputs)
        if not graph.outputs or any(
            graph.type_of(name).container for name in (*graph.inputs, *graph.outputs)
        ):
            return None
        values = self.reference.fetch(graph.inputs)
        # An engine knows these when it is built, and treats a node differently if it does not.
        shapes = {name for node in nodes for name in shape_operands(node)}.difference(self.graph.inputs)
        frozen = {name: values.pop(name) for name in graph.inputs if name in self.static or name in shapes}
        profile = self.extents.profile_for(values)
        declared = self.extents.named_axes(profile)
        graph = replace(
            graph, inputs=tuple(values), constants={**graph.constants, **frozen}, declared=declared
        )
        return Case(graph, values, self.target, self.reference, marked=self.marked).with_profile(profile)

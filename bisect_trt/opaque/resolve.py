"""Gives each opaque node an oracle. One that has none is cut out, with all that needs its results."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import onnx

from bisect_trt.backends.engine import Engine
from bisect_trt.backends.protocol import Failure
from bisect_trt.backends.reference import Program, ReferenceFailure
from bisect_trt.case.case import Case, Target
from bisect_trt.case.prepare import Opaque, Workload
from bisect_trt.graph.arrays import as_type
from bisect_trt.graph.cast import own_low_type, widen
from bisect_trt.graph.cut import downstream, part
from bisect_trt.graph.ends import ending_at
from bisect_trt.graph.formats import FP32, format_named, format_of
from bisect_trt.graph.model import FLOAT, FLOAT_TYPES, Graph, Node, Oracle, TensorType, all_nodes
from bisect_trt.graph.ops import static_tensors
from bisect_trt.judge.replay import Replay
from bisect_trt.opaque.in_reference import oracle_in
from bisect_trt.opaque.on_engine import NoResult, OnEngine
from bisect_trt.settings import Settings
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.sequence import LazySamples
from bisect_trt.tensors.spec import Tensors

# In onnxruntime's own domains, any other error is that of the model or its inputs.
_NO_SUCH_OPERATOR = re.compile(r"not a registered|No Op registered|Could not find an implementation")


def past_opaque_nodes(workload: Workload, engine: Engine) -> Workload:
    if not any(map(_unknown_kinds, workload.model.graph.nodes)):
        return workload
    resolver = _Resolver(workload, engine)
    for node in workload.model.graph.nodes:
        resolver.resolve(node.name)
    return resolver.workload()


def _unknown_kinds(node: Node) -> set[tuple[str, str]]:
    inner = (each for each in all_nodes([node]) if not each.oracle)
    return {(each.domain, each.op) for each in inner if not onnx.defs.has(each.op, each.domain)}


class _Resolver:
    """Goes through the nodes in order, since each needs the results of those before it."""

    def __init__(self, workload: Workload, engine: Engine) -> None:
        self._workload, self._engine, self._model = workload, engine, workload.model
        self._feeds = workload.samples[0]
        self._fit()
        wide = self._wide
        self._known = {name: as_type(self._feeds[name], wide.types[name].numpy) for name in wide.inputs}
        self._runnable: set[tuple[str, str]] = set()
        self._found = Opaque(workload.model)
        # Results that were saved, and those that cannot be had.
        self._fed: Tensors = {}
        self._lost: set[str] = set()
        self._refusal: ReferenceFailure | None = None

    def resolve(self, name: str) -> None:
        node = self._wide.node(name)
        if (kinds := _unknown_kinds(node)) <= self._runnable or not self._lost.isdisjoint(node.reads):
            return
        missing = [each for each in node.reads if each not in self._known and each in self._wide.producer]
        self._known |= Replay(self._wide, self._known, self._known, missing).runner(lambda each: each)()
        try:
            self._known |= Program(part(self._wide, [node], node.writes), node.writes).run(self._known)
            self._runnable |= kinds
            return
        except ReferenceFailure as error:
            if node.domain.startswith("com.microsoft") and not _NO_SUCH_OPERATOR.search(str(error)):
                raise
            self._refusal = self._refusal or error
        # Until something tells, its results are taken to be of the type of its operands.
        given = self._model.graph
        floats = (dtype for dtype in map(self._typed.dtype, node.reads) if dtype in FLOAT_TYPES)
        own = next(floats, FLOAT)
        self._set_types({each: given.dtype(each) or own for each in node.writes})
        alone = part(self._wide, [self._wide.node(name)], node.writes)
        if oracle := self._oracle(alone):
            results = oracle(alone, self._known)
            nodes = tuple(replace(n, oracle=oracle) if n.name == name else n for n in self._model.graph.nodes)
            self._model = replace(self._model, graph=replace(self._model.graph, nodes=nodes))
        else:
            results = self._saved(node)
        self._set_types({n: TensorType.of(a).dtype for n, a in results.items() if not is_float(a.dtype)})
        self._known |= {n: as_type(a, self._wide.types[n].numpy) for n, a in results.items()}

    def workload(self) -> Workload:
        workload, found, model = self._workload, replace(self._found, model=self._model), self._model
        graph, gone = model.graph, self._lost | self._fed.keys()
        if not (found.unjudged or found.by_engine or found.by_reference):
            return workload
        if not gone:
            return replace(workload, model=model, opaque=found)
        dropped = [node for node in graph.nodes if not gone.isdisjoint(node.writes)]
        # What the nodes that are cut out would have read has to be right.
        static = static_tensors(graph)
        read = (name for node in dropped for name in node.reads if name not in static)
        outputs = [name for name in (*graph.outputs, *read) if name in graph.tensors and name not in gone]
        if not outputs and self._refusal:
            raise self._refusal
        fed = {name: as_type(array, self._typed.types[name].numpy) for name, array in self._fed.items()}
        model = ending_at(model, list(dict.fromkeys(outputs)), fed)
        samples = [partial(self._sample, index) for index in range(len(workload.samples))]
        return replace(
            workload,
            model=model,
            samples=LazySamples(samples),
            metrics={name: each for name, each in workload.metrics.items() if name not in gone},
            opaque=replace(
                found,
                dropped=tuple(node.name for node in dropped),
                lost_outputs=tuple(name for name in graph.outputs if name in gone),
            ),
        )

    def _sample(self, index: int) -> Tensors:
        workload = self._workload
        saved = workload.observed[index] if self._fed else {}
        return workload.samples[index] | {name: saved[name] for name in self._fed if name in saved}

    def _oracle(self, alone: Graph) -> Oracle | None:
        (node,), engine = alone.nodes, self._engine
        if engine.can.build and engine.can.miscompile:
            if oracle := self._with_an_engine(alone):
                return oracle
        # With no GPU, TensorRT's builder may still be asked.
        elif engine.can.build and (
            run := engine.refusal(self._in(FLOAT).build(alone, self._operands(alone)))
        ):
            self._note_refusal(node, run.failure)
        return None if node.name in self._found.failures else self._in_reference(node)

    def _with_an_engine(self, alone: Graph) -> Oracle | None:
        """A model that the engine cannot run whole is cut, so that the rest is still judged."""
        (node,), low = alone.nodes, self._low_type
        for dtype in dict.fromkeys((FLOAT, low)):
            try:
                (on_engine := self._in(dtype))(alone, self._known)
            except NoResult as error:
                failure = error.failure
                continue
            is_cast = dtype != low and not own_low_type(self._typed)
            if is_cast and not self._in(low).takes_its_type(alone, self._operands(alone)):
                self._found.pinned[node.name] = f"the engine does not take {node.op} in {format_of(low).name}"
            if standard := self._in_reference(node):
                return standard
            (self._found.by_engine if dtype == FLOAT else self._found.unjudged).append(node.name)
            return on_engine
        self._note_refusal(node, failure)
        return None

    def _in_reference(self, node: Node) -> Oracle | None:
        oracle = oracle_in(self._standard, self._wide, node, self._known) if self._standard else None
        self._found.by_reference.extend([node.name] if oracle else [])
        return oracle

    def _saved(self, node: Node) -> Tensors:
        saved = self._workload.observed[0] if self._workload.observed else {}
        results = {name: saved[name] for name in node.writes if name in saved}
        self._fed |= results
        self._lost |= downstream(self._wide, set(node.writes) - results.keys())
        self._found.unjudged.append(node.name)
        return results

    def _note_refusal(self, node: Node, failure: Failure | None) -> None:
        # Saved tensors come from an engine that could run it.
        if failure and not self._workload.observed:
            self._found.failures[node.name] = failure

    def _operands(self, alone: Graph) -> Tensors:
        return {name: self._known[name] for name in alone.inputs}

    def _in(self, dtype: int) -> OnEngine:
        return OnEngine(self._engine, self._workload.options, dtype)

    @property
    def _low_type(self) -> int:
        return own_low_type(self._typed) or format_named(self._workload.options.precision).dtype

    @cached_property
    def _standard(self) -> Case | None:
        """The user's reference, if onnxruntime can run that."""
        if original := self._workload.original:
            with suppress(ReferenceFailure, KeyError):
                return Case.of(widen(original.fitted(self._feeds)), self._feeds, Target(FP32, Settings()))
        return None

    def _set_types(self, dtypes: dict[str, int]) -> None:
        graph = self._model.graph
        if changed := {
            name: TensorType(dtype) for name, dtype in dtypes.items() if graph.dtype(name) != dtype
        }:
            self._model = replace(self._model, graph=replace(graph, types={**graph.types, **changed}))
            self._fit()

    def _fit(self) -> None:
        self._typed = self._model.fitted(self._feeds)
        self._wide = widen(self._typed)

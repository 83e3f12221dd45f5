"""The engine under test as the oracle of a node: it builds that node alone."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bisect_trt.backends.engine import Build, Engine
from bisect_trt.backends.protocol import Run
from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.backends.store import array_digest
from bisect_trt.graph.cast import lower, with_boundary_casts
from bisect_trt.graph.model import FLOAT, Graph, TensorType
from bisect_trt.options import Options
from bisect_trt.settings import Settings
from bisect_trt.tensors.spec import Array, Tensors


class NoResult(ReferenceFailure):
    def __init__(self, graph: Graph, run: Run) -> None:
        self.failure = run.failure
        reason = run.failure.message if run.failure else ""
        super().__init__(f"The engine cannot run node {graph.nodes[0].name!r} on its own: {reason}")


class OnEngine:
    def __init__(self, engine: Engine, options: Options, dtype: int = FLOAT) -> None:
        """The node computes in `dtype`."""
        self._engine, self._dtype = engine, dtype
        self._settings = Settings(
            optimization_level=options.optimization_level,
            workspace_mib=options.workspace,
            plugins=options.plugin_paths,
            device=options.device,
        )
        # A search asks for the same node many times.
        self._built: dict[Hashable, Callable[[Sequence[Tensors]], list[Run]]] = {}

    def __call__(self, graph: Graph, known: Mapping[str, Array]) -> Tensors:
        feeds = {name: known[name] for name in graph.inputs}
        constants = (array_digest(array, array.dtype) for array in graph.constants.values())
        key = graph.outputs, *((name, array.shape) for name, array in feeds.items()), *constants
        if key not in self._built:
            self._built[key] = self._engine.running_many(self.build(graph, feeds))
        [run] = self._built[key]([feeds])
        if run.failure:
            raise NoResult(graph, run)
        return {name: np.asarray(run.outputs[name]) for name in graph.outputs}

    def build(self, graph: Graph, feeds: Tensors, casts_results: bool = True) -> Build:
        types = {name: TensorType.of(array) for name, array in feeds.items()}
        types |= {name: TensorType(graph.dtype(name)) for name in graph.outputs}
        nodes = (replace(graph.nodes[0], oracle=self),)
        graph = replace(graph, nodes=nodes, types={**graph.types, **types})
        typed = graph if self._dtype == FLOAT else lower(graph, self._dtype, ())
        return Build(with_boundary_casts(typed, None if casts_results else ()), feeds, self._settings)

    def takes_its_type(self, graph: Graph, feeds: Tensors) -> bool:
        """A crash does not say no: that is a fault to find."""
        build = self.build(graph, feeds, casts_results=False)
        run = self._engine.run(build)
        if run.failure:
            return run.failure.verdict != "build_failure"
        return all(array.dtype == build.graph.types[name].numpy for name, array in run.outputs.items())

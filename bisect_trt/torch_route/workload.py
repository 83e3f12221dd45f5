"""A torch module as the pipeline's Model and Workload."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import onnx

from bisect_trt.case.case import Case
from bisect_trt.case.prepare import Workload
from bisect_trt.graph.aten import RESULT_TYPE, operator_of
from bisect_trt.graph.cut import ancestors, part
from bisect_trt.graph.load import Model
from bisect_trt.graph.model import FLOAT_TYPES, Graph
from bisect_trt.graph.tracing import Traced, explained, input_specs, silenced
from bisect_trt.settings import Compilation, Precision
from bisect_trt.tensors.spec import Array, Tensors
from bisect_trt.torch_route.from_program import Program


@dataclass(frozen=True, kw_only=True)
class TorchModel(Model):
    program: Program

    @staticmethod
    def of(traced: Traced) -> "TorchModel":
        with silenced(), explained(f"Could not export {traced.name}"):
            program = Program(traced)
        graph, specs = program.graph(traced.samples[0]), tuple(input_specs(traced.program))
        return TorchModel(traced.name, graph, specs, program.modules, onnx.ModelProto(), program=program)

    def fitted(self, feeds: Mapping[str, Array]) -> Graph:
        own = self.graph
        if all(own.types[name].shape == feeds[name].shape for name in own.inputs):
            return own
        whole = self.program.graph(feeds)
        needed = part(whole, ancestors(whole, own.outputs), own.outputs)
        declared = {name: whole.types[name] for name in own.declared}
        return replace(needed, inputs=own.inputs, declared=declared)

    def nodes_named(self, pattern: str) -> Iterator[str]:
        """By their operator, or by a module that holds them. Any other pattern is passed on."""
        found = False
        for node in () if pattern in self.graph.position else self.graph.nodes:
            operator, module = operator_of(node), self.modules.get(node.name, "")
            is_in = module and (fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*"))
            if is_in or f"{operator}.".startswith(f"{pattern.removeprefix('torch.ops.')}."):
                found = True
                yield node.name
        if not found:
            yield pattern


@dataclass(frozen=True, kw_only=True)
class TorchWorkload(Workload):
    compilation: Compilation
    # The compiler itself takes the module to 16 bits.
    is_weak: bool

    def case(self, feeds: Tensors, precision: Precision | None, can_type_weakly: bool = False) -> Case:
        case = super().case(feeds, precision, self.is_weak)
        return replace(
            self._compiled(case, precision), whole=case.whole and self._compiled(case.whole, precision)
        )

    def _compiled(self, case: Case, precision: Precision | None) -> Case:
        graph, target, compilation = case.graph, case.target, self.compilation
        # Torch-TensorRT allows it unless told otherwise.
        is_default = not compilation.function and precision != "fp32" and self.options.allow_tf32 is None
        tf32 = (target.settings.tf32 or is_default) and "disable_tf32=True" not in compilation.options
        unfollowing = {
            node.name: "torch gives its result a type of its own"
            for node in graph.nodes
            if node.domain and not node.attribute(RESULT_TYPE)
            if all(graph.dtype(name) not in FLOAT_TYPES for name in node.reads)
        }
        settings = replace(target.settings, tf32=tf32, compilation=compilation)
        # TensorRT for RTX uses TF32 whatever it is told, and so do PyTorch's own convolutions.
        may_use_tf32 = target.may_use_tf32 or compilation.device != "cpu"
        pinned = {**target.pinned, **unfollowing}
        return replace(
            case, target=replace(target, settings=settings, pinned=pinned, may_use_tf32=may_use_tf32)
        )

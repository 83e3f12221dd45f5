"""From what the user brought to a case for each sample."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, cast

from bisect_trt.backends.choose import tensorrt_name
from bisect_trt.backends.protocol import Failure
from bisect_trt.case.case import Case, Reference, Target
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.determinism import with_fixed_draws
from bisect_trt.case.expected import criterion_for, expecting
from bisect_trt.case.float_weights import with_float_weights
from bisect_trt.case.metrics import Metric, parse_metrics
from bisect_trt.case.ranges import check_within, given_profile, given_shapes
from bisect_trt.errors import InputError
from bisect_trt.graph.cast import (
    BF16_OPSET,
    own_low_type,
    pinned_to_fp32,
    widen,
    with_opset_for,
    with_valid_types,
)
from bisect_trt.graph.ends import ending_at
from bisect_trt.graph.formats import BF16, FP32, format_named, format_of
from bisect_trt.graph.from_torch import to_onnx
from bisect_trt.graph.load import Model, load_model
from bisect_trt.graph.model import Graph
from bisect_trt.graph.opset import needs_shapes, raise_opset
from bisect_trt.graph.originals import with_originals
from bisect_trt.graph.tracing import is_torch, trace
from bisect_trt.options import Options
from bisect_trt.result import Tolerance
from bisect_trt.settings import Precision, Profile, Settings
from bisect_trt.tensors.feeds import load_feeds, load_observed
from bisect_trt.tensors.made_up import make_up_feeds
from bisect_trt.tensors.spec import Tensors

# onnxruntime and TensorRT's parser read nothing older.
_OLDEST_OPSET = 9


@dataclass(frozen=True)
class Opaque:
    """What became of the nodes that the reference cannot run."""

    # With all its nodes.
    model: Model
    # By where their true results come from.
    by_engine: list[str] = field(default_factory=list)
    by_reference: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    # Those that the engine takes only in fp32, and those that it cannot run.
    pinned: dict[str, str] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    # All nodes that were cut out, and the outputs that went with them.
    dropped: tuple[str, ...] = ()
    lost_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    model: Model
    samples: Sequence[Tensors]
    # What an engine gave elsewhere for each sample, if that is what is to be judged.
    observed: Sequence[Tensors]
    # The fp32 model that a 16-bit one was cast from.
    original: Model | None
    options: Options
    inputs_made_up: bool
    is_from_torch: bool
    # The user's, by output.
    metrics: Mapping[str, list[Metric]]
    profile: Profile = ()
    opaque: Opaque | None = None
    # By output, where quantization noise calls for a wider bound than the usual one.
    bounds: Mapping[str, float] = field(default_factory=dict)

    @property
    def tolerance(self) -> Tolerance | None:
        atol, rtol = self.options.atol, self.options.rtol
        return None if atol is None and rtol is None else Tolerance(atol or 0, rtol or 0)

    @cached_property
    def unobserved(self) -> list[str]:
        """The outputs that the saved tensors lack."""
        outputs = self.model.graph.outputs
        lacking = {name for seen in self.observed for name in outputs if name not in seen}
        return [name for name in outputs if name in lacking]

    def case(self, feeds: Tensors, precision: Precision | None, can_type_weakly: bool = False) -> Case:
        graph, target = self.plan(feeds, precision, can_type_weakly)
        case = Case.of(graph, feeds, target)
        return case if self.observed else with_fixed_draws(case)

    def plan(
        self, feeds: Tensors, precision: Precision | None, can_type_weakly: bool
    ) -> tuple[Graph, Target]:
        check_within(self.profile, feeds)
        graph = raise_opset(self.model.fitted(feeds), _OLDEST_OPSET)
        own = own_low_type(graph)
        own_name = format_of(own).name if own else None
        if own and precision in ("fp16", "bf16") and precision != own_name:
            raise InputError(f"The model is already {own_name}, so it cannot be built in {precision}.")
        if self.original:
            graph = with_float_weights(with_originals(graph, self.original.graph), self.original.graph)
        if own and precision in ("fp32", "tf32"):
            graph, own = replace(widen(graph), declared={}), None
        held = format_named(own_name if own else precision)
        is_weak = can_type_weakly and not self.options.strongly_typed
        # A 16-bit model keeps its own types, unless a flag asks for what `trtexec --fp16` makes of it.
        is_weak &= not own or precision is not None
        precision = cast(Precision, own_name) if own else precision
        if held is not FP32 and not own:
            if held is BF16:
                if needs_shapes(graph):
                    graph = replace(graph, types={**graph.types, **Reference(graph, feeds).types})
                graph = raise_opset(graph, BF16_OPSET)
            graph = graph if is_weak else with_opset_for(graph, held.dtype)
            if held is BF16 and graph.opsets.get("", BF16_OPSET) < BF16_OPSET:
                raise InputError(f"bf16 needs opset {BF16_OPSET}, and onnx cannot convert this model to it.")
        allow_tf32 = self.options.allow_tf32
        settings = Settings(
            typing="weak" if is_weak else "strong",
            weak_precision=precision if is_weak and precision in ("fp16", "bf16") else None,
            # As in every engine that is not told otherwise.
            tf32=(held is not FP32 or precision == "tf32") if allow_tf32 is None else allow_tf32,
            optimization_level=self.options.optimization_level,
            workspace_mib=self.options.workspace,
            plugins=self.options.plugin_paths,
            device=self.options.device,
            profile=self.profile,
        )
        keep = frozenset(name for pattern in self.options.keep_fp32 for name in _matching(graph, pattern))
        pinned = pinned_to_fp32(graph, None if own or is_weak else held.dtype)
        pinned |= self.opaque.pinned if self.opaque else {}
        # Only TensorRT's own workers are sure to have it off, unless the user says so of their engine.
        is_tensorrt = not self.observed and tensorrt_name(self.options) is not None
        is_tf32_off = held is FP32 and not settings.tf32 and (precision == "fp32" or is_tensorrt)
        return graph, Target(held, settings, bool(own), keep, pinned, not is_tf32_off)

    def criterion(self, case: Case, feeds: Tensors) -> Criterion:
        found = criterion_for(case, feeds, self._expected_from, self.tolerance)
        return replace(found, bounds=self.bounds).deferring(self.metrics)

    def expecting(self, case: Case, feeds: Tensors) -> Callable[[Tensors], Tensors]:
        return expecting(case, feeds, self._expected_from)

    @property
    def _expected_from(self) -> Model | None:
        """Where the model was cut, the original may call its tensors otherwise. Its weights still count."""
        original, is_cut = self.original, self.options.outputs or (self.opaque and self.opaque.dropped)
        if original and is_cut and not set(self.model.graph.outputs) <= original.graph.producer.keys():
            return None
        return original


def prepare(source: Any, inputs: Any, options: Options) -> Workload:
    traced = trace(source, inputs, options.trust_pt2, options.shapes) if is_torch(source) else None
    if traced:
        model, inputs = load_model(to_onnx(traced)), traced.samples
        model = replace(model, name=traced.name, graph=with_valid_types(model.graph))
    else:
        model = source if isinstance(source, Model) else load_model(source)
    if options.outputs:
        model = ending_at(model, options.outputs)
    if inputs is None and options.observed is not None and any(not spec.optional for spec in model.specs):
        raise InputError("Observed tensors can be judged only with the inputs that gave them.")
    least, best, most = given_shapes(options)
    samples = (
        [make_up_feeds(model.specs, {**least, **most, **best, **options.shapes})]
        if inputs is None
        else load_feeds(
            inputs,
            model.specs,
            shapes=options.shapes,
            round_floats=options.reference is not None,
            inner_tensors=model.graph.producer,
        )
    )
    observed = (
        []
        if options.observed is None
        else load_observed(options.observed, model.graph.outputs, model.output_dtypes)
    )
    if observed and len(observed) != len(samples):
        raise InputError(
            f"There are {len(samples)} samples of inputs, but {len(observed)} of observed tensors."
        )
    for tensors in observed:
        if tensors.keys().isdisjoint(model.graph.producer):
            raise InputError(
                f"No observed tensor has the name of one in the model, such as {model.graph.outputs[0]!r}."
            )
    original = None if options.reference is None else load_model(options.reference)
    return Workload(
        model,
        samples,
        observed,
        original,
        options,
        traced.inputs_made_up if traced else inputs is None and any(samples),
        traced is not None,
        parse_metrics(options.metric, model.graph.outputs),
        () if observed else given_profile(options, model.specs, samples[0]),
    )


def _matching(graph: Graph, pattern: str) -> list[str]:
    """A node's name, an operator, a glob, a regular expression, or several of these with commas between."""
    for names in _readings(graph, pattern):
        if names:
            return names
    if "," in pattern:
        return [
            name for piece in pattern.split(",") if piece.strip() for name in _matching(graph, piece.strip())
        ]
    nodes = graph.at_any_depth
    close = difflib.get_close_matches(pattern, {*nodes, *(node.op for node in nodes.values())}, 1)
    hint = f" The closest is {close[0]!r}." if close else ""
    raise InputError(f"No node or operator matches {pattern!r}, which is to be kept in fp32.{hint}")


def _readings(graph: Graph, pattern: str) -> Iterator[list[str]]:
    nodes = graph.at_any_depth
    yield [pattern] if pattern in nodes else []
    yield [name for name, node in nodes.items() if node.op == pattern]
    yield [name for name in nodes if fnmatchcase(name, pattern)]
    with suppress(re.error):
        yield [name for name in nodes if re.fullmatch(pattern, name)]

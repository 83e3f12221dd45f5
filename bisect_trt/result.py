"""What a run found, as plain frozen data. Errors are relative L2 distances from the fp32 reference."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bisect_trt.settings import Partition, Precision, Profile, Runtime, Settings
from bisect_trt.tensors.spec import Tensors

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 1

Verdict = Literal[
    "healthy", "precision", "miscompile", "build_failure", "crash", "hang", "integration", "untested"
]
Cause = Literal[
    "overflow",
    "underflow",
    "rounding",
    "cancellation",
    "accumulation",
    "quantization",
    "wrong_values",
    "inf_or_nan",
    "wrong_shape",
    "wrong_type",
    "build_failure",
    "unsupported",
    "crash",
    "hang",
    # Of the code around an engine.
    "layout",
    "swapped_channels",
    "data_type",
    "swapped_buffers",
    "first_item_only",
    "unwritten_buffer",
    "stale_buffer",
]


@dataclass(frozen=True)
class Tolerance:
    """A right engine keeps every element within atol + rtol * |expected|."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    expected: float
    actual: float


@dataclass(frozen=True)
class Mismatch:
    """How one tensor is wrong."""

    tensor: str
    # As expected, then as the engine gave them. Types are numpy's names.
    shape: tuple[int, ...]
    dtype: str
    actual_shape: tuple[int, ...]
    actual_dtype: str
    wrong_elements: int
    # The worst few. Empty where the shape or type is wrong.
    elements: tuple[Element, ...] = ()
    # The share of wrong elements in each cell of a grid of at most 32 by 64.
    # Columns span the last axis, and rows all other axes flattened.
    wrong_map: tuple[tuple[float, ...], ...] = ()
    # Where the tensor has parts of different scales, the one that is wrong, as in "columns 4 to 83".
    part: str | None = None


@dataclass(frozen=True)
class Shrink:
    """One step by which a reproducer got smaller."""

    step: str
    probes: int
    nodes: int
    elements: int


@dataclass(frozen=True)
class Reproducer:
    """All that upstream gets to see. Under `anonymize`, the names in here are not the user's."""

    # Exactly what the engine was given. It holds no metadata or doc string of the source model.
    model: onnx.ModelProto = field(repr=False)
    inputs: Tensors = field(repr=False)
    expected: Tensors = field(repr=False)
    # For each output. The engine's result breaks at least one, unless its shape or type is what is wrong.
    tolerances: dict[str, Tolerance]
    # The blamed node, by its name in `model`.
    node: str
    # What the engine did: a wrong output, or else its error message.
    mismatch: Mismatch | None
    message: str | None
    # No weight, input or activation of the user's is left in it.
    synthetic: bool
    anonymized: bool
    # It showed the fault in `failures` of `runs` fresh processes.
    runs: int
    failures: int
    # False where the search was stopped early, so that nodes may be left that could go.
    minimal: bool
    # Changes that were tried and make the fault go, such as "building in fp32".
    vanishes_with: tuple[str, ...] = ()
    # Nodes pinned to fp32 by layer precision, in a weakly typed engine.
    keep_fp32: tuple[str, ...] = ()
    # Whether onnx's reference evaluator gives onnxruntime's result. None where it was not or cannot be run.
    references_agree: bool | None = None
    history: tuple[Shrink, ...] = ()
    # Where the engine gave no result: whether the builder refused it, so that no GPU is needed to see that;
    # the signal or CUDA error of a crash; the seconds after which a hang was ended.
    from_builder: bool = False
    crash_code: str | None = None
    timeout: int | None = None
    # Where only some executions of one engine show the fault, which: "with fallback kernels", for one.
    condition: str = ""
    # TensorRT's timing cache, where the fault needs the tactics in it.
    tactics: bytes | None = field(default=None, repr=False)
    # Of its own inputs, where the fault needs axes that stay dynamic.
    profile: Profile = ()


@dataclass(frozen=True)
class OtherRun:
    """What repro.py gave in another environment."""

    python: str
    # As in "TensorRT for RTX 1.4.0.76". Empty where none was loaded.
    runtime: str
    # None where it neither passed nor showed the fault, for the reason given.
    fails: bool | None
    reason: str = ""


@dataclass(frozen=True)
class Enclosure:
    """An If, a Loop or a Scan that a node is inside."""

    node: str
    op_type: str
    # "then_branch" or "else_branch".
    branch: str | None = None
    # From 0. None where the fault needs the loop as a whole.
    iteration: int | None = None


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    cause: Cause
    # Where the fault starts, and the node at which the error first becomes large.
    node: str
    op_type: str
    tensor: str
    symptom: str
    # One sentence in the user's own numbers and names, so not for upstream.
    explanation: str
    # The user's nodes in the reproducer.
    nodes: tuple[str, ...] = ()
    # The reproducer showed the fault in a fresh process.
    verified: bool = False
    # Other nodes at which the same pattern goes wrong.
    repeats: tuple[str, ...] = ()
    # "marked": seen only with tensors marked as outputs. "unmarked": marking them hides it.
    seen: Literal["always", "marked", "unmarked"] = "always"
    # The node's operator is one that the reference does not have.
    is_plugin: bool = False
    # For a node in a body, what it is inside, the outermost first.
    within: tuple[Enclosure, ...] = ()
    # The fused engine layer and the torch module that hold the node, where known.
    layer: str | None = None
    module: str | None = None
    # As seen in the user's whole model.
    mismatch: Mismatch | None = None
    reproducer: Reproducer | None = None
    # The index of the sample that shows it.
    sample: int = 0
    # Where it shows only under a profile: the shapes to which that sample was resized.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Tensors whose marking as an output makes the reproducer's fault go.
    hidden_by: tuple[str, ...] = ()
    # It comes and goes, between builds or between executions of one engine.
    intermittent: bool = False
    # It shows only with tensors marked, and would have spoiled the outputs of the engine as the user builds
    # it if that had it too. So it does not count towards the verdict.
    harmless: bool = False
    # For each repeat that a probe of its own confirmed, its nodes by those of `nodes`.
    sites: tuple[dict[str, str], ...] = field(default=(), repr=False)
    # What to change in the code around the engine. An `integration` finding has this, and no node.
    fix: str = ""
    # Of a compiled torch module: the line that the node comes from, as "file:line: code".
    source: str | None = None
    # Whether TensorRT also gets the reproducer wrong when it is exported to ONNX. None where not tried.
    through_onnx: bool | None = None
    # One for each of `also_python`.
    other_runs: tuple[OtherRun, ...] = ()

    @property
    def headline(self) -> str:
        if self.verdict == "integration":
            return f"{self.verdict} at {self.tensor}"
        return f"{self.verdict} at {self.node} ({self.op_type})"

    @property
    def model(self) -> onnx.ModelProto | None:
        return self.reproducer.model if self.reproducer else None


@dataclass(frozen=True)
class Latencies:
    """The seconds that the quickest execution of each engine took on the GPU."""

    cured: float
    uncured: float
    fp32: float | None

    @staticmethod
    def are_close(one: float, other: float) -> bool:
        """Launching an engine varies by up to a tenth of a millisecond while other workers use the GPU."""
        return abs(one - other) < 1e-4


@dataclass(frozen=True)
class Rescale:
    """A quantizer's scale before and after. Where it has one for each channel or block, the largest."""

    node: str
    old: float
    new: float


@dataclass(frozen=True)
class Cure:
    """A change that ran on the whole model, on the same backend, and left it healthy."""

    keep_fp32: tuple[str, ...]
    # Tensors to mark as outputs, so that a bad fusion does not form.
    mark_outputs: tuple[str, ...]
    # Of the worst output.
    error: float
    model: onnx.ModelProto = field(repr=False)
    # No kind of site can go without losing the cure or its room. Only version 0.1 saved any other value.
    minimal: bool = True
    # The user's metrics with the cure, by output.
    scores: dict[str, tuple[Score, ...]] = field(default_factory=dict)
    # Nodes that are written in another way, with the same meaning.
    rewritten: tuple[str, ...] = ()
    # The builder's settings, where the cure needs others than the user's.
    settings: Settings | None = None
    latencies: Latencies | None = None
    # Another profile than the one that was tested. An empty one pins every axis.
    profile: Profile | None = None
    # Patterns of the node names that AutoCast must exclude. Empty where AutoCast cannot give this cure.
    autocast: tuple[str, ...] = ()
    # Quantizers that get another scale, and those that are taken out. Each is named as in `QuantizerRow`.
    rescaled: tuple[Rescale, ...] = ()
    unquantized: tuple[str, ...] = ()
    # Of a compiled torch module: the lines that `keep_fp32` come from.
    sources: tuple[str, ...] = ()
    # Of the inputs that it ran with.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    """A metric's value over all samples."""

    metric: str
    value: float
    # The user's. None for a metric that is only shown.
    bound: float | None = None
    met: bool = True


@dataclass(frozen=True)
class OutputRow:
    """One output of the model, over all samples."""

    name: str
    # For integers and bools, the share of elements that differ.
    error: float
    # What rounding after each node gives.
    predicted_error: float
    max_abs_error: float
    # For a test of this output. None where the output is at fault, or where zeros or shuffled values would
    # pass any tolerance that the engine does.
    tolerance: Tolerance | None
    scores: tuple[Score, ...] = ()
    # The index of the sample with the largest error.
    worst_sample: int = 0


@dataclass(frozen=True)
class TensorRow:
    name: str
    node: str
    op_type: str
    # The type in which the engine holds it.
    dtype: str
    shape: tuple[int, ...]
    # Of the reference's finite, non-zero elements. Both are 0 where there are none.
    min_abs: float
    max_abs: float
    emulator_error: float
    # None where the engine's tensor was not seen.
    engine_error: float | None = None
    # The node's own worst error as a multiple of what rounding allows. Above 1 it is suspect.
    replay_excess: float | None = None


@dataclass(frozen=True)
class QuantizerRow:
    """What one quantizer does by itself to the float model's values, on the sample that was looked into."""

    # The node that quantizes, or the DequantizeLinear of weights that are stored quantized.
    node: str
    tensor: str
    format: str
    is_weight: bool
    # The nodes that compute with its values.
    readers: tuple[str, ...]
    # Of the tensor or its worst part. None where the float values are not known.
    error: float | None = None
    # The shares of values that lie beyond its range, and of non-zero values that become 0.
    clipped: float | None = None
    zeroed: float | None = None


@dataclass(frozen=True)
class Rebuild:
    """Our own build of a model whose saved outputs or saved engine were found wrong."""

    runtime: Runtime
    verdict: Verdict
    same_fault: bool


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    # The model's file name without its folder or suffix.
    name: str
    precision: Precision
    runtime: Runtime
    settings: Settings
    node_count: int
    # The one to act on is first: faults before harmless ones, verified before unverified, then the earliest.
    findings: tuple[Finding, ...] = ()
    cure: Cure | None = None
    # Those that matter first: a key-value cache comes last.
    outputs: tuple[OutputRow, ...] = ()
    # In the order of the graph, for the sample that was looked into.
    tensors: tuple[TensorRow, ...] = field(default=(), repr=False)
    # Nodes that were not cast to the low type, each with the reason.
    left_in_fp32: dict[str, str] = field(default_factory=dict)
    # Whole sentences: made-up inputs, risks that only the emulator shows, TF32, the other 16-bit type.
    notes: tuple[str, ...] = ()
    # Outputs, nodes and points of the profile that could not be judged. With any, the verdict is not healthy.
    unjudged: tuple[str, ...] = ()
    samples: int = 1
    # The index of the sample that shows the findings.
    sample: int = 0
    # The emulator ran because `auto` found no TensorRT or no GPU. This says which.
    fallback: str | None = None
    # The time limit or Ctrl-C ended the run early.
    stopped: bool = False
    # Real values may go into reproducer.zip.
    include_data: bool = False
    # The path of the user's fp32 model. None where there is no such file.
    fp32_file: str | None = None
    # The name of the engine file that was judged.
    saved_engine: str | None = None
    rebuild: Rebuild | None = None
    partition: Partition | None = None
    # The largest error first.
    quantizers: tuple[QuantizerRow, ...] = field(default=(), repr=False)
    probes: int = 0
    # Wall time by step, and in all under "total".
    seconds: dict[str, float] = field(default_factory=dict)
    # The files that the run read, which `save` must not replace. They are not stored.
    paths_read: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @property
    def backend(self) -> str:
        return self.runtime.name

    @property
    def faults(self) -> list[Finding]:
        """The findings that affect the engine as the user builds it."""
        return [finding for finding in self.findings if not finding.harmless]

    @property
    def keep_fp32(self) -> list[str]:
        return list(self.cure.keep_fp32) if self.cure else []

    def records(self) -> list[dict[str, object]]:
        """One dict for each tensor, as pandas.DataFrame takes them."""
        return [dict(vars(row)) for row in self.tensors]

    def __str__(self) -> str:
        from bisect_trt.report.terminal import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from bisect_trt.report.html import render_summary

        return render_summary(self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write result.json, the report, each reproducer and the fixed model."""
        from bisect_trt.report.folder import save_result

        return save_result(self, Path(folder))

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> Result:
        """Read what `save` wrote."""
        from bisect_trt.report.folder import load_result

        return load_result(Path(folder))

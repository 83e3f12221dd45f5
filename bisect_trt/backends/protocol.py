"""What passes between the main process and a worker. Importing numpy here would slow each worker's start."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Protocol

from bisect_trt.settings import Partition, Profile, Runtime, Settings

if TYPE_CHECKING:
    import onnx

    from bisect_trt.tensors.spec import Tensors


class Backend(Protocol):
    """Another runtime to test in TensorRT's place."""

    def run(self, model: onnx.ModelProto, feeds: Tensors) -> Tensors:
        """Return every graph output, or raise BuildError. A parameter named `settings` gets the Settings."""


@dataclass(frozen=True)
class Job:
    # A serialised ModelProto. Its large weights are external data, in files inside `folder`.
    model: bytes
    folder: str
    feeds: Tensors
    settings: Settings
    # Nodes that a weakly typed engine must run in fp32. A strongly typed graph says so itself.
    keep_fp32: tuple[str, ...] = ()
    # Also return the engine's layers and its unfused debug tensors.
    inspect: bool = False
    # A probe may reuse kernels from earlier builds, and runs its engine many times. A verification does not.
    reuse_caches: bool = True
    # Time the tactics anew, as the user's builder would. Otherwise all builds of a call choose alike.
    retimed: bool = False
    # False where only the builder's failure is of interest. Compiling kernels takes far longer.
    execute: bool = True
    # The verdict rests on this run, so it is given longer to show a race.
    thorough: bool = False
    # Also measure the latency.
    timed: bool = False
    # Further inputs, each executed once. Their shapes may differ within the profile.
    more_feeds: tuple[Tensors, ...] = ()
    # Jobs of one series have the same engine, so a worker that has built it may keep it.
    series: str = ""
    # Unless None, `feeds` is executed once more, after a call in which these inputs had other values.
    varied: tuple[str, ...] | None = None
    # The path of a serialised engine, to run in place of one built from `model`.
    saved: str = ""


@dataclass(frozen=True)
class Layer:
    name: str
    # The ONNX nodes fused into it, and the engine's own names for what it writes.
    nodes: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Failure:
    verdict: Literal["build_failure", "crash", "hang"]
    message: str
    # The rest is left out of the text by which saved probes know their fault.
    is_from_builder: bool = field(default=False, repr=False, compare=False)
    # The signal or the CUDA error of a crash, and the seconds after which a hang was ended.
    code: str | None = field(default=None, repr=False, compare=False)
    timeout: int | None = field(default=None, repr=False, compare=False)

    @property
    def first_line(self) -> str:
        return self.message.strip().partition("\n")[0]


@dataclass(frozen=True)
class Run:
    outputs: Tensors = field(default_factory=dict)
    failure: Failure | None = None
    layers: tuple[Layer, ...] = ()
    # By the engine's own tensor names, as in Layer.outputs.
    debug_tensors: Tensors = field(default_factory=dict)
    log: str = ""
    seconds: float = 0
    # Of the quickest execution on a GPU, which other work there disturbs least.
    latency: float | None = None
    # Outputs of later executions of the same engine that differ, as they do where kernels race.
    other_outputs: tuple[Tensors, ...] = ()
    # One of those in races.py, and the runs on the same inputs that differ from this one under another.
    condition: str = ""
    otherwise: tuple[Run, ...] = ()
    # A run for each of `Job.more_feeds`.
    more: tuple[Run, ...] = ()
    # What the engine was built for. Only the engine itself can tell that of a saved one.
    profile: Profile = ()
    # Of a module that Torch-TensorRT compiled.
    partition: Partition | None = None
    # The worker cannot take another job.
    ends_process: bool = False

    @property
    def executions(self) -> list[Run]:
        return [
            replace(self, outputs=outputs, condition=run.condition, other_outputs=(), otherwise=())
            for run in (self, *self.otherwise)
            for outputs in (run.outputs, *run.other_outputs)
        ]


class Runner(Protocol):
    """Lives in a worker. It is pickled before `start`, and serves one job at a time."""

    def start(self) -> Runtime:
        """Load the runtime, or raise MachineError."""

    def run(self, job: Job) -> Run:
        """Faults of the engine come back in Run.failure. Faults of the machine raise MachineError."""

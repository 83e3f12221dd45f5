"""All that running one sample has shown."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property

from bisect_trt.backends.protocol import Run
from bisect_trt.case.bound import Bound
from bisect_trt.case.case import Case
from bisect_trt.case.emulated import EmulatedRun
from bisect_trt.judge.judge import Deviation
from bisect_trt.parallel import Stopped
from bisect_trt.tensors.spec import Array


@dataclass
class MarkedRun:
    """What the engine's own tensors showed."""

    deviations: list[Deviation] = field(default_factory=list)
    # For each deviation, the tensors that were marked when it showed.
    marks: dict[str, list[str]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    excess: dict[str, float] = field(default_factory=dict)
    # Tensors that no engine could be built to return.
    unseen: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Observation:
    sample: int
    case: Case
    bound: Bound
    emulated: EmulatedRun
    # The engine as the user would build it, and those of its outputs that rounding does not explain.
    run: Run
    deviations: list[Deviation] = field(default_factory=list)
    marked: MarkedRun = field(default_factory=MarkedRun)
    # Where TensorRT went wrong, the same engine with its layers and debug tensors.
    inspection: Future[Run] | None = None
    # A near tie changed the shape of a saved output, and all else is sound.
    is_excused: bool = False

    def inspected(self) -> Run:
        """Waits for the inspection. Empty where there is none, or it was stopped."""
        try:
            return self.inspection.result() if self.inspection else Run()
        except Stopped:
            return Run()

    @cached_property
    def damage(self) -> Array:
        return self.bound.damage(self.run.outputs)

    @cached_property
    def emulated_damage(self) -> Array:
        return self.bound.damage(self.emulated.outputs)

    @property
    def is_damaged(self) -> bool:
        return bool((self.damage > 1).any())

    @property
    def is_misshapen(self) -> bool:
        """Whether an output has another shape than in fp32, on the engine or the emulator."""
        return any(
            name not in outputs or outputs[name].shape != expected.shape
            for outputs in (self.run.outputs, self.emulated.outputs)
            for name, expected in self.bound.expected.items()
        )

    @property
    def is_miscompiled(self) -> bool:
        return bool(self.run.failure or self.deviations or self.marked.deviations)

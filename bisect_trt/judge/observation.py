"""All that running the samples has shown."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from bisect_trt.backends.protocol import Run
from bisect_trt.case.case import Case
from bisect_trt.case.criterion import Criterion
from bisect_trt.case.emulated import EmulatedRun
from bisect_trt.case.samples import SampleSet
from bisect_trt.judge.judge import Deviation
from bisect_trt.judge.tally import Tally
from bisect_trt.parallel import Stopped
from bisect_trt.tensors.spec import Array, Tensors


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
    """One case under one criterion."""

    sample: int
    case: Case
    criterion: Criterion
    emulated: EmulatedRun
    emulated_damage: Array
    # The engine as the user would build it, and those of its outputs that rounding does not explain.
    run: Run
    damage: Array
    deviations: list[Deviation] = field(default_factory=list)
    marked: MarkedRun = field(default_factory=MarkedRun)
    # Where TensorRT went wrong, the same engine with its layers and debug tensors.
    inspection: Future[Run] | None = None
    # Where the model has control flow: what lies in its bodies, as seen in an unrolled copy, and the rest.
    parts: tuple["Observation", ...] = ()
    # The user's samples, from which a quantizer can get a new scale. None that were made up.
    all_feeds: Sequence[Tensors] = ()

    @staticmethod
    def on_the_emulator(
        sample: int, case: Case, criterion: Criterion, emulated: EmulatedRun
    ) -> "Observation":
        damage = criterion.damage(emulated.outputs)
        return Observation(sample, case, criterion, emulated, damage, Run(emulated.outputs), damage)

    def with_run(self, run: Run, deviations: list[Deviation]) -> "Observation":
        return replace(self, run=run, damage=self.criterion.damage(run.outputs), deviations=deviations)

    def under(self, criterion: Criterion) -> "Observation":
        damage, emulated = (criterion.damage(each.outputs) for each in (self.run, self.emulated))
        return replace(self, criterion=criterion, damage=damage, emulated_damage=emulated)

    def inspected(self) -> Run:
        """Waits for the inspection. Empty where there is none, or it was stopped."""
        try:
            return self.inspection.result() if self.inspection else Run()
        except Stopped:
            return Run()

    @property
    def views(self) -> tuple["Observation", ...]:
        """In which to look for the faults. A cure is still tried on the model itself."""
        return self.parts or (self,)

    @property
    def is_damaged(self) -> bool:
        return bool((self.damage > 1).any())

    @property
    def is_miscompiled(self) -> bool:
        return bool(self.run.failure or self.deviations or self.marked.deviations) or any(
            each.is_miscompiled for each in self.parts
        )


@dataclass
class Observations:
    """Only the first sample and those that look wrong are observed in depth. All count in the tally."""

    samples: SampleSet
    tally: Tally
    in_depth: list[Observation] = field(default_factory=list)

    def __iter__(self) -> Iterator[Observation]:
        """The gravest first."""
        return iter(sorted(self.in_depth, key=_gravity, reverse=True))

    @property
    def views(self) -> list[Observation]:
        return [view for each in self for view in each.views]

    def of(self, sample: int) -> Observation:
        """The one of the model as it is."""
        return next(each for each in self.in_depth if each.sample == sample)


def _gravity(observation: Observation) -> tuple[bool, float]:
    return observation.is_miscompiled, observation.damage.max(initial=1)

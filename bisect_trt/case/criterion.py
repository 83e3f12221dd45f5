"""How far the outputs may be from fp32's. Damage is the error as a multiple of that, so past 1 is a fault."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.choices import FEWEST_FLIPS, LARGE_SHARE, Flips, flips, is_amount
from bisect_trt.case.emulated import Runner, Vary
from bisect_trt.case.parts import Part, Piece, parts_of, pieces_of
from bisect_trt.compare import (
    OUTPUT_BOUND,
    Distance,
    allowance,
    as_numbers,
    became_ordinary,
    describe,
    distance,
    extremes,
    has_new_nonfinite,
    outside,
)
from bisect_trt.graph.model import Node
from bisect_trt.graph.ops import is_plugin
from bisect_trt.result import Mismatch, Tolerance
from bisect_trt.tensors.dtypes import is_float, is_text
from bisect_trt.tensors.spec import Array, Tensors

# One wrong integer is past the bound. This share of them is twice as far, so that a search sees progress.
_WRONG_SHARE = 0.01
# Fewer candidates than this have no spread to speak of: two that are nearly tied have none.
_FEWEST_FOR_A_SPREAD = 16


@dataclass(frozen=True, eq=False)
class Criterion:
    """For one sample. `samples.SetCriterion` is the one for all of them together."""

    # The outputs of the user's fp32 model, less those that are random.
    expected: Tensors
    # The user's own bound.
    tolerance: Tolerance | None = None
    pieces: Mapping[str, Sequence[Piece]] = field(default_factory=dict)
    # Outputs that are the result of a choice, with the node that makes it.
    choices: Mapping[str, Node] = field(default_factory=dict)
    # Outputs that another criterion answers for.
    deferred: frozenset[str] = frozenset()
    # Flags the elements for which ONNX allows several results.
    open_elements: Tensors = field(default_factory=dict)
    # In place of OUTPUT_BOUND, for outputs with much ordinary quantization noise.
    bounds: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(case: Case, expected: Tensors, tolerance: Tolerance | None) -> "Criterion":
        pieces = {name: pieces_of(case, name) for name, array in expected.items() if is_float(array.dtype)}
        every = list(map(case.graph.node, case.ties))
        ties = [node for node in every if not is_plugin(node)]
        # A TopK's values and a choice's operands matter only as far as later nodes or the user read them.
        choices = {node.writes[-1]: node for node in ties}
        added = {name for node in ties for name in (*node.reads, *node.writes)}
        deferred = added - choices.keys() - set(case.as_given.graph.outputs)
        deferred |= {node.writes[0] for node in ties if node.op == "TopK" and not node.attribute("sorted", 1)}
        # A plugin's choices cannot be counted, so only its operands are held to the bound.
        deferred |= {name for node in every if is_plugin(node) for name in node.writes}
        return Criterion(expected, tolerance, pieces, choices, frozenset(deferred))

    @property
    def is_users(self) -> bool:
        return self.tolerance is not None

    def deferring(self, names: Iterable[str]) -> "Criterion":
        return replace(self, deferred=self.deferred.union(names))

    def of_another(self, expected: Tensors) -> "Criterion":
        """For another sample of the same model. Pieces fit only an output of the same shape."""
        pieces = {
            name: each if expected[name].shape == self.expected[name].shape else ()
            for name, each in self.pieces.items()
        }
        return replace(self, expected=expected, pieces=pieces, open_elements={})

    def measure(self, case: Case, vary: Vary, runner: Runner, enough: float = np.inf) -> Array:
        """The damage that a change leaves. One past `enough` need not be exact."""
        return self.damage(runner(vary(case))([case.feeds])[0].outputs)

    def damage(self, outputs: Tensors, sizes: Mapping[str, float] | None = None) -> Array:
        """`sizes` are those that `size` gives, if they are at hand."""
        damage = (
            0 if name in self.deferred else self._damage(name, outputs, sizes) for name in self.expected
        )
        return np.fromiter(damage, float)

    def past(self, damage: Array) -> list[str]:
        return [name for name, size in zip(self.expected, damage, strict=True) if size > 1]

    def distance(self, name: str, actual: Array | None) -> Distance:
        """Of the whole output, without its masks."""
        expected, extreme = self.expected[name], self._extremes[name]
        if extreme is None or actual is None or actual.shape != expected.shape:
            return distance(actual, expected)
        if became_ordinary(actual, expected)[extreme].any():
            return distance(None, expected)
        return distance(actual.reshape(-1)[~extreme], expected.reshape(-1)[~extreme])

    def worst_error(self, outputs: Tensors) -> float:
        names = self.expected.keys() - self.deferred - self.choices.keys() or self.expected
        return max((self.distance(name, outputs.get(name)).error for name in names), default=0)

    def size(self, name: str, actual: Array | None) -> float:
        """The error of the output or its worst part, each against its own scale."""
        whole = self.distance(name, actual).size
        if actual is None or not 0 < whole < np.inf:
            return whole
        return max([whole, *(size for size, _ in self._part_sizes(name, actual))])

    def flips(self, outputs: Tensors) -> dict[str, Flips]:
        """By the name of the node that chooses."""
        made = self.choices.keys() & outputs.keys()
        return {
            node.name: flips(node, outputs[name], self.expected[name])
            for name, node in self.choices.items()
            if name in made
        }

    def parts(self, name: str) -> list[Part]:
        if name not in self._parts:
            expected, extreme = self.expected[name], self._extremes[name]
            parts = parts_of(expected, self.pieces[name]) if name in self.pieces else ()
            self._parts[name] = [
                part if extreme is None else replace(part, places=part.places[~extreme[part.places]])
                for part in parts
            ]
        return self._parts[name]

    @np.errstate(all="ignore")
    def worst_output(self, outputs: Tensors, among: Container[str]) -> Mismatch | None:
        """How the output that is furthest past the bound is wrong."""
        damage = dict(zip(self.expected, self.damage(outputs), strict=True))
        past = [name for name in outputs if name in among and damage.get(name, 0) > 1]
        if not past:
            return None
        name = max(past, key=damage.__getitem__)
        actual, expected, own = outputs[name], self.expected[name], self.tolerance
        if actual.shape != expected.shape or is_text(expected.dtype):
            return describe(name, actual, expected, None)
        if own:
            return describe(
                name,
                actual,
                expected,
                self._outside(name, actual, own.atol + own.rtol * np.abs(as_numbers(expected))),
            )
        allowed, sizes = allowance(expected, OUTPUT_BOUND), list(self._part_sizes(name, actual))
        damaged = [part for size, part in sizes if size > OUTPUT_BOUND]
        for part in damaged:
            allowed[part.places] = allowance(expected.reshape(-1)[part.places], OUTPUT_BOUND)
        mismatch = describe(name, actual, expected, self._outside(name, actual, allowed))
        worst = max(sizes, key=lambda pair: pair[0])[1] if damaged else None
        return replace(mismatch, part=worst.name(expected.shape)) if worst else mismatch

    @cached_property
    def _parts(self) -> dict[str, list[Part]]:
        return {}

    @cached_property
    def _extremes(self) -> dict[str, Array | None]:
        return {name: extremes(array) for name, array in self.expected.items()}

    def _part_sizes(self, name: str, actual: Array) -> Iterator[tuple[float, Part]]:
        got, wanted = actual.reshape(-1), self.expected[name].reshape(-1)
        return ((distance(got[part.places], wanted[part.places]).size, part) for part in self.parts(name))

    def _outside(self, name: str, actual: Array, allowed: Array) -> Array:
        wrong, extreme = outside(actual, self.expected[name], allowed), self._extremes[name]
        return (
            wrong
            if extreme is None
            else np.where(extreme, became_ordinary(actual, self.expected[name]), wrong)
        )

    @np.errstate(all="ignore")
    def _damage(self, name: str, outputs: Tensors, sizes: Mapping[str, float] | None) -> float:
        actual, expected = outputs.get(name), self.expected[name]
        if actual is not None and name in self.open_elements and actual.shape == expected.shape:
            actual, sizes = np.where(self.open_elements[name], expected, actual), None
        if actual is not None and name in self.choices:
            return self._choice_damage(self.choices[name], actual, expected, outputs)
        if actual is None or actual.shape != expected.shape:
            return np.inf
        if is_float(expected.dtype) and not self.tolerance:
            return (sizes[name] if sizes else self.size(name, actual)) / self.bounds.get(name, OUTPUT_BOUND)
        if not self.tolerance or is_text(expected.dtype):
            share = distance(actual, expected).error
            return share and 1 + share / _WRONG_SHARE
        if self.distance(name, actual).error == np.inf or has_new_nonfinite(actual, expected):
            return np.inf
        wanted = as_numbers(expected)
        errors = np.abs(as_numbers(actual) - wanted)
        allowed = np.maximum(self.tolerance.atol + self.tolerance.rtol * np.abs(wanted), np.finfo("f").tiny)
        return float(np.nan_to_num(errors / allowed)[np.isfinite(wanted)].max(initial=0))

    def _choice_damage(self, node: Node, actual: Array, expected: Array, outputs: Tensors) -> float:
        """Flips are ordinary if they are few, and the candidates kept the digits that tell them apart."""
        if not (flipped := flips(node, actual, expected)).changed:
            return 0
        losses = [self._loss_of_contrast(name, outputs) for name in node.reads if name in self.pieces]
        if is_amount(node, expected) and actual.shape == expected.shape:
            # One step is what a near tie costs, however large a share of the amount that is.
            wanted, steps = as_numbers(expected), as_numbers(actual) - as_numbers(expected)
            past_one = wanted + np.sign(steps) * np.maximum(np.abs(steps) - 1, 0)
            return max([distance(past_one, wanted).size, *losses]) / OUTPUT_BOUND
        share = flipped.share / LARGE_SHARE if flipped.changed >= FEWEST_FLIPS else 0
        return max([share, *(loss / OUTPUT_BOUND for loss in losses)])

    def _loss_of_contrast(self, name: str, outputs: Tensors) -> float:
        """Only the differences between candidates count, so an offset that they share is no scale."""
        actual, expected = outputs.get(name), self.expected[name]
        if actual is None or actual.shape != expected.shape:
            return np.inf
        extreme = self._extremes[name]
        got, wanted = (
            as_numbers(a) if extreme is None else as_numbers(a)[~extreme] for a in (actual, expected)
        )
        offset = wanted.mean() if wanted.size >= _FEWEST_FOR_A_SPREAD else 0
        return distance(got - offset, wanted - offset).size

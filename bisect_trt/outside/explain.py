"""Tests each mistake by running the reference with it.

A mistake fits if the judge puts all that is left down to rounding, on every wrong sample that is tried. It is
named only if a fault of the engine would not give the same outputs by chance, as it does give NaN or zeros.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.backends.reference import ReferenceFailure
from bisect_trt.backends.store import array_digest
from bisect_trt.compare import OUTPUT_BOUND, as_numbers, distance
from bisect_trt.graph.formats import TF32_UNIT
from bisect_trt.outside.call import Call
from bisect_trt.outside.memory import known_or
from bisect_trt.outside.mistakes import Mistake, mistakes
from bisect_trt.parallel import checkpoint
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.spec import Array, Tensors

# Of the dozens of mistakes that are tried, none should match so many bits by chance.
_TELLING_BITS = 10
# The judge is costly, so it sees only what is this near the reference, and this much nearer than before.
_NEAR, _NEARER = 2 * OUTPUT_BOUND, 2


@dataclass(frozen=True)
class Explanation:
    named: Mistake | None = None
    # The first that fits but cannot be told from a fault of the engine.
    possible: Mistake | None = None


@dataclass(frozen=True)
class _Fit:
    # How many bits of the wrong outputs a mistake predicts, and how far from them it still is.
    bits: float
    error: float


def explain(calls: Sequence[Call]) -> Explanation:
    """Each call has a wrong output."""
    possible, tried, to_beat = None, set[Hashable](), math.inf
    for mistake in mistakes(calls):
        checkpoint()
        fits: list[_Fit] = []
        for call in calls:
            if not (fit := _fit(mistake, call, tried if call is calls[0] else set())):
                break
            fits.append(fit)
        else:
            bits, error = sum(fit.bits for fit in fits), max(fit.error for fit in fits)
            if _NEARER * error >= to_beat:
                continue
            if bits >= _TELLING_BITS if mistake.is_evident is None else mistake.is_evident:
                return Explanation(named=mistake)
            possible = possible or mistake
            # Any other that fits no better comes down to the same zeros. Outputs of NaN alone tell nothing.
            if mistake.is_evident is not None:
                to_beat = error
            if not to_beat or not any(map(_has_numbers, calls)):
                break
    return Explanation(possible=possible)


def _has_numbers(call: Call) -> bool:
    return any(np.isfinite(as_numbers(call.outputs[name])).any() for name in call.wrong)


def _fit(mistake: Mistake, call: Call, tried: set[Hashable]) -> _Fit | None:
    if (fed := mistake.fed(call)) is None:
        return _Fit(0, 0)
    returned = mistake.returned(call)
    # Axes of length 1 make many layouts the same.
    effect = tuple((name, _digest(array)) for name, array in (*fed.items(), *returned.items()))
    if not effect or (key := (mistake.cause, effect)) in tried:
        return None
    tried.add(key)
    # A new buffer most often holds zeros.
    feeds = call.case.feeds | {name: known_or(array, 0) for name, array in fed.items()}
    # A user who names no precision most often has an fp16 engine, and no mistake is as small as its rounding.
    precision = mistake.precision or ("fp16" if call.is_precision_unknown else None)
    try:
        predicted = call.reference(feeds) if fed else call.case.expected
        for outputs in _readings(call, fed, predicted, call.outputs | returned):
            if any(array.shape != predicted[name].shape for name, array in outputs.items()):
                return None
            filled = {name: known_or(array, predicted[name]) for name, array in outputs.items()}
            if _is_near(call, filled, predicted) and call.is_rounding(feeds, call.saved | filled, precision):
                return _Fit(
                    sum(_bits(call, name, outputs[name], predicted[name]) for name in call.wrong),
                    max(distance(filled[name], predicted[name]).error for name in call.wrong),
                )
    except ReferenceFailure:
        pass
    return None


def _digest(array: Array) -> Hashable:
    return array_digest(known_or(array, 0), array.dtype), np.ma.count(array)


def _readings(call: Call, fed: Tensors, predicted: Tensors, outputs: Tensors) -> Iterator[Tensors]:
    """The outputs whole, and then without the elements that the unknown part of an input has a say in."""
    yield outputs
    # Ids that are all past a table's end give zeros, as a faulty lookup does. Only the rest can tell.
    if any(map(np.ma.is_masked, fed.values())) and not call.past_their_tables(fed):
        feeds = call.case.feeds
        other = call.reference(feeds | {name: known_or(array, feeds[name]) for name, array in fed.items()})
        if all(other[name].shape == array.shape for name, array in outputs.items()):
            known: Tensors = {
                name: np.ma.array(array, mask=other[name] != predicted[name])
                for name, array in outputs.items()
            }
            if any(np.ma.count(known[name]) for name in call.wrong):
                yield known


def _is_near(call: Call, outputs: Tensors, predicted: Tensors) -> bool:
    is_nearer = False
    for name in call.wrong:
        actual, wanted = outputs[name], predicted[name]
        left = distance(actual, wanted)
        if left.error > _NEAR or (np.isfinite(as_numbers(actual)) > np.isfinite(as_numbers(wanted))).any():
            return False
        is_nearer |= _NEARER * left.size <= distance(call.outputs[name], call.case.expected[name]).size
    return is_nearer


def _bits(call: Call, name: str, actual: Array, predicted: Array) -> float:
    """The number of known and telling elements, times the bits that the mistake gains on each."""
    known = ~np.ma.getmaskarray(actual) & np.isfinite(as_numbers(predicted)).reshape(predicted.shape)
    values, saved, plain = predicted[known], call.outputs[name], call.case.expected[name]
    # One value throughout tells no more than one element does.
    telling = min(int(np.count_nonzero(values)), values.size if (values != values[:1]).any() else 1)
    before = distance(saved[known], plain[known]).error if saved.shape == plain.shape == known.shape else 1
    after = distance(np.ma.getdata(actual)[known], values).error
    floor = TF32_UNIT if is_float(values.dtype) else min(before, 1) / (np.abs(values).max(initial=0) + 2.0)
    gain = min(before, 1) / max(after, floor) if before else 0
    return float(telling * math.log2(gain)) if gain >= _NEARER else 0

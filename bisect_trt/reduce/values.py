"""Replaces the user's weights, inputs and activations with made-up values that show the same fault."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bisect_trt.diagnose.compare import MASK_SIZE, as_numbers, is_float, magnitudes, rms
from bisect_trt.diagnose.formats import BF16, FP16
from bisect_trt.diagnose.subject import Subject
from bisect_trt.graph.arrays import as_type, rounded
from bisect_trt.graph.cut import ancestors
from bisect_trt.graph.model import all_nodes
from bisect_trt.graph.ops import LOOKUPS, MEASURES, shape_operands
from bisect_trt.reduce.search import Search
from bisect_trt.tensors.spec import Array

# A recipe learns nothing of an array but its shape, its sign and the power of two of its size.
Recipe = Callable[[Array, np.random.Generator], Array]

# A few constant indices say which elements an operation picks. More than this are data.
_FEW_INDICES = 16
# Trying tensors one by one takes a round of probes for each.
_MOST_ONE_BY_ONE = 32


def _power_of_two(size: float) -> float:
    return float(2.0 ** math.floor(math.log2(size))) if size else 1.0


def _extreme(array: Array) -> float:
    """The power of two under the largest element, with that element's sign."""
    largest = magnitudes(array)[1]
    return _power_of_two(largest) * (-1 if largest and not (as_numbers(array) == largest).any() else 1)


def _small_integers(array: Array, random: np.random.Generator) -> Array:
    return random.choice([-3, -2, -1, 1, 2, 3] if is_float(array) else [0, 1], array.shape)


def _small_positives(array: Array, random: np.random.Generator) -> Array:
    return random.integers(array.dtype.kind != "b", 4, array.shape)


def _noise(array: Array, random: np.random.Generator) -> Array:
    values = as_numbers(array)
    scale = _power_of_two(rms(values[np.abs(values) < MASK_SIZE]))
    noise = rounded(random.standard_normal(array.shape) * scale * 1.5, BF16.numpy)
    return noise if (values < 0).any() else np.abs(noise)


def _up_to_extreme(array: Array, random: np.random.Generator) -> Array:
    return rounded(np.array(random.uniform(0.5, 2, array.shape) * _extreme(array)), BF16.numpy)


def _ramp(array: Array, _: np.random.Generator) -> Array:
    return np.linspace(0, _extreme(array), array.size).round().reshape(array.shape)


def _full(array: Array, _: np.random.Generator) -> Array:
    return np.full(array.shape, _extreme(array))


def _zeros(array: Array, _: np.random.Generator) -> Array:
    return np.zeros(array.shape)


# The plainest first. A recipe is listed twice where another draw may show what the first did not.
_RECIPES: list[Recipe] = [
    _small_integers,
    _small_positives,
    _small_integers,
    _noise,
    _up_to_extreme,
    _full,
    _zeros,
    _ramp,
    _noise,
]


def replace_values(search: Search) -> None:
    if search.steps[-1].synthetic:
        return
    subject = search.best
    real = private_values(subject)
    if not real:
        search.steps[-1] = replace(search.steps[-1], synthetic=True)
        return
    recipes = range(len(_RECIPES))
    at_once = (dict.fromkeys(real, recipe) for recipe in recipes)
    if search.adopt_first("values", at_once, partial(_made_up, subject), synthetic=True):
        return
    # One tensor may have to change before another can.
    for name in [*real, *real] if 1 < len(real) <= _MOST_ONE_BY_ONE else []:
        choices = ({name: recipe} for recipe in recipes if name in real)
        if search.adopt_first("values", choices, partial(_made_up, search.best), synthetic=real == [name]):
            real.remove(name)


def private_values(subject: Subject) -> list[str]:
    """Inputs and constants that hold data. Those that define an operation, such as axes, are left out."""
    graph = subject.graph
    nodes = list(all_nodes(graph.nodes))
    shapes = {name for node in nodes for name in shape_operands(node)}
    measured = {name for node in nodes if node.op in MEASURES for name in node.reads}
    shaping = (
        node for node in ancestors(graph, shapes & subject.static, measured) if node.op not in MEASURES
    )
    shapes.update(name for node in shaping for name in node.reads)
    indices = {node.inputs[1] for node in nodes if node.op in LOOKUPS}

    def is_defining(name: str, array: Array) -> bool:
        if not array.size or (name in shapes and array.size <= _FEW_INDICES):
            return True
        if name not in graph.constants or array.dtype.kind in "OSU":
            return False
        if name in indices:
            return array.size <= _FEW_INDICES
        return array.size == 1 and (not is_float(array) or _is_plain(graph.originals.get(name, array)))

    return [
        name for name, array in {**subject.feeds, **graph.constants}.items() if not is_defining(name, array)
    ]


def _is_plain(scalar: Array) -> bool:
    """Typed by a person, as an epsilon, an exponent or a mask is, rather than learned."""
    size = abs(float(as_numbers(scalar)[0]))
    if not 0 < size < MASK_SIZE or size in (FP16.largest, _power_of_two(size)):
        return True
    return bool(
        as_type(np.array(float(f"{size:.2g}")), scalar.dtype) == as_type(np.array(size), scalar.dtype)
    )


@np.errstate(all="ignore")
def _made_up(subject: Subject, recipes: Mapping[str, int]) -> Subject | None:
    graph = subject.graph
    feeds, constants, originals = dict(subject.feeds), dict(graph.constants), dict(graph.originals)
    for name, recipe in recipes.items():
        holder = feeds if name in feeds else constants
        array = originals.get(name, holder[name])
        if array.dtype.kind in "OSU":
            return None
        random = np.random.default_rng([recipe, zlib.crc32(name.encode())])
        values = as_type(np.asarray(_RECIPES[recipe](array, random)), array.dtype)
        holder[name] = as_type(values, holder[name].dtype)
        if name in originals:
            originals[name] = values
    candidate = Subject.of(replace(graph, constants=constants, originals=originals), feeds, subject.target)
    return candidate if _finite_outputs(candidate) >= _finite_outputs(subject) else None


def _finite_outputs(subject: Subject) -> set[str]:
    return {
        name for name, array in subject.expected.items() if not is_float(array) or np.isfinite(array).all()
    }

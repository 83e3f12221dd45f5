"""The user's own measures of an output, such as top-1 agreement, taken over all samples."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bisect_trt.case.choices import missing
from bisect_trt.compare import as_numbers, became_ordinary, extremes
from bisect_trt.errors import InputError
from bisect_trt.graph.cut import ancestors, parents, rings
from bisect_trt.graph.model import Graph, Node
from bisect_trt.graph.ops import REARRANGING
from bisect_trt.options import imported
from bisect_trt.tensors.dtypes import is_float
from bisect_trt.tensors.refusal import closest_name_hint
from bisect_trt.tensors.spec import Array

_USUAL_K = 5
_FORMS = "top1, topk, cosine, psnr, relative, agreement or module:function"
_CACHE = re.compile(r"present|past|cache", re.IGNORECASE)
_LOGITS = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|hidden|feat|pool", re.IGNORECASE)
# A shorter last axis holds coordinates or the like, and no direction.
_SHORTEST_EMBEDDING = 16


@dataclass(frozen=True)
class Metric:
    """Each sample gives an amount and a weight. The metric is `finish` of the ratio of their sums."""

    name: str
    terms: Callable[[Array, Array], tuple[float, float]]
    finish: Callable[[float], float] = lambda loss: 1 - loss
    # The opposite of `finish`. The ratio is a loss: 0 for a perfect result, and larger for a worse one.
    loss_at: Callable[[float], float] = lambda value: 1 - value
    bound: float | None = None
    # No sample's amount is negative, so a search may stop once the first few have missed the bound.
    only_grows: bool = True

    @np.errstate(all="ignore")
    def of(self, actual: Array | None, expected: Array) -> tuple[float, float]:
        """A result of the wrong shape, or with a new NaN, is as bad as can be."""
        if actual is None or actual.shape != expected.shape:
            return math.inf, 1
        if not expected.size:
            return 0, 0
        amount, weight = self.terms(actual, expected)
        is_spoiled = is_float(actual.dtype) and (np.isnan(actual) & ~np.isnan(expected)).any()
        return math.inf if is_spoiled or math.isnan(amount) else float(amount), float(weight)

    def value(self, amount: float, weight: float) -> float:
        return self.finish(amount / weight if weight else math.inf if amount else 0)

    def damage(self, amount: float, weight: float) -> float:
        if self.bound is None or not amount:
            return 0
        # So that 198 of 200 meets 0.99, whatever floats make of it.
        return round(amount / max(weight * self.loss_at(self.bound), 1e-300), 9)


def is_cache(output: str) -> bool:
    return bool(_CACHE.search(output))


def is_read_by_rank(output: str, expected: Array) -> bool:
    """Whether it is named as class scores or an embedding, of which only the order or direction counts."""
    is_long = is_float(expected.dtype) and expected.ndim > 0 and expected.shape[-1] >= _SHORTEST_EMBEDDING
    return is_long and bool(_LOGITS.search(output) or _EMBEDDING.search(output))


def parse_metrics(given: Any, outputs: Iterable[str]) -> dict[str, list[Metric]]:
    """By output. One that names no output is for all but the key-value caches."""
    outputs, found = list(outputs), dict[str, list[Metric]]()
    is_one = isinstance(given, str) or (isinstance(given, tuple) and len(given) == 2 and callable(given[0]))
    if not (is_one or isinstance(given, list | tuple)):
        raise InputError(
            f"metric must be like 'top1:0.99' or (function, 0.99), or a list of those, not {given!r}."
        )
    for each in [given] if is_one else given:
        output, metric = _parsed(each)
        if output and output not in outputs:
            raise InputError(
                f"The metric's output {output!r} is not the model's{closest_name_hint(output, outputs)}."
            )
        for name in [output] if output else [name for name in outputs if not is_cache(name)] or outputs:
            found.setdefault(name, []).append(metric)
    return found


def fitting_metric(graph: Graph, output: str, expected: Array) -> Metric:
    """The one that people go by for such an output."""
    if not is_float(expected.dtype):
        is_ranked = any(node.op == "TopK" for node in ancestors(graph, [output]))
        return named_metric("topk" if is_ranked and expected.ndim else "agreement")
    length = expected.shape[-1] if expected.ndim else 1
    if length > 1 and not _EMBEDDING.search(output) and (_LOGITS.search(output) or _is_head(graph, output)):
        return named_metric("top1")
    return named_metric("cosine" if length >= _SHORTEST_EMBEDDING else "relative")


def named_metric(name: str, bound: float | None = None) -> Metric:
    if top := re.fullmatch(r"top(k|[1-9]\d{0,5})", name):
        return Metric(name, partial(_top_misses, _USUAL_K if top[1] == "k" else int(top[1])), bound=bound)
    if name in _METRICS:
        return Metric(name, *_METRICS[name], bound=bound)  # type: ignore[arg-type, misc]
    if ":" not in name:
        raise InputError(f"There is no metric {name!r}. Use {_FORMS}.")
    return _own_metric(name, imported(name, "metric"), bound)


def _parsed(given: Any) -> tuple[str, Metric]:
    if isinstance(given, tuple) and len(given) == 2 and callable(given[0]):
        name = getattr(given[0], "__name__", "metric")
        return "", _own_metric(name, given[0], _bound(given[1], name))
    output, _, rest = str(given).strip().rpartition("=")
    name, _, bound = (text.strip() for text in rest.rpartition(":"))
    if not name:
        raise InputError(f"The metric {given!r} is not like top1:0.99 or logits=cosine:0.999.")
    metric = named_metric(name if ":" in name else name.lower().replace("top-", "top"), _bound(bound, name))
    if metric.bound is not None and (
        metric.loss_at(metric.bound) < 0 or (name == "relative" and metric.bound < 0)
    ):
        raise InputError(f"No result can meet {given!r}. A share is written as in top1:0.99.")
    return output.strip(), metric


def _bound(given: Any, name: str) -> float:
    try:
        if math.isfinite(bound := float(given)):
            return bound
    except (TypeError, ValueError):
        pass
    raise InputError(f"The bound of the metric {name} must be a number, not {given!r}.")


def _own_metric(name: str, function: Callable[[Array, Array], Any], bound: float | None) -> Metric:
    """Its mean over the samples has to reach the bound. With no known best, its loss is 1 there."""
    target = bound or 0.0
    scale = abs(target) or 1

    def terms(actual: Array, expected: Array) -> tuple[float, float]:
        try:
            return 1 + (target - float(function(actual.copy(), expected.copy()))) / scale, 1
        except Exception as error:  # It is the user's own code.
            raise InputError(f"The metric {name} failed: {type(error).__name__}: {error}") from error

    return Metric(name, terms, lambda loss: target - (loss - 1) * scale, lambda _: 1, bound, False)


def _is_head(graph: Graph, output: str) -> bool:
    """Whether it is what a classifier ends in: a Softmax or a dense layer."""

    def behind(graph: Graph, node: Node) -> list[Node]:
        has_bias = node.op == "Add" and any(name in graph.constants for name in node.reads)
        return parents(graph, node)[:1] if has_bias or node.op in REARRANGING - {"Concat"} else []

    *_, last = rings(graph, [graph.producer[output].name], behind) if output in graph.producer else [[]]
    return any(graph.node(name).op in ("Gemm", "LogSoftmax", "MatMul", "Softmax") for name in last)


def _rows(array: Array) -> Array:
    return as_numbers(array).reshape(-1, array.shape[-1] if array.ndim else 1)


def _ordinary(actual: Array, expected: Array) -> tuple[Array, Array]:
    """As rows, with 0 for masks."""
    got, wanted = _rows(actual).astype(np.float64), _rows(expected).astype(np.float64)
    if (extreme := extremes(expected)) is not None:
        got[(extreme & ~became_ordinary(actual, expected)).reshape(got.shape)] = 0
        wanted[extreme.reshape(got.shape)] = 0
    return got, wanted


def _top_misses(k: int, actual: Array, expected: Array) -> tuple[float, float]:
    """The share of fp32's k best that are not among the engine's. Integers are taken to be such picks."""
    if not is_float(expected.dtype):
        return (
            _disagreements(actual, expected)
            if k == 1
            else (missing(_rows(actual), _rows(expected)), expected.size)
        )
    if k == 1:
        return _disagreements(_rows(actual).argmax(axis=1), _rows(expected).argmax(axis=1))
    got, wanted = (np.argsort(-_rows(array), axis=1, kind="stable")[:, :k] for array in (actual, expected))
    return missing(got, wanted), wanted.size


def _disagreements(actual: Array, expected: Array) -> tuple[float, float]:
    return int(np.count_nonzero(actual != expected)), expected.size


def _cosine_losses(actual: Array, expected: Array) -> tuple[float, float]:
    got, wanted = _ordinary(actual, expected)
    lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
    cosines = np.where(lengths > 0, (got * wanted).sum(axis=1) / lengths, (got == wanted).all(axis=1))
    return float(np.maximum(1 - cosines, 0).sum()), len(wanted)


def _squared_errors(peak: bool, actual: Array, expected: Array) -> tuple[float, float]:
    got, wanted = _ordinary(actual, expected)
    squares = np.square(wanted)
    return np.square(got - wanted).sum(), squares.max() * squares.size if peak else squares.sum()


_METRICS: Mapping[str, tuple[Callable[..., Any], ...]] = {
    "agreement": (_disagreements,),
    "cosine": (_cosine_losses,),
    "psnr": (
        partial(_squared_errors, True),
        lambda loss: -10 * math.log10(loss) if loss else math.inf,
        lambda decibels: 10 ** min(-decibels / 10, 300),
    ),
    "relative": (partial(_squared_errors, False), math.sqrt, lambda error: error * error),
}

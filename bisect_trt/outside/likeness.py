"""Whether a saved output that lies behind a near tie, such as a detector's, is like the true one at all.

Saved tensors cannot be fed the reference's choices, so the judge has to excuse such an output. But a few
choices that flip only reorder its rows and replace some.
"""

import numpy as np

from bisect_trt.case.case import Case
from bisect_trt.case.choices import is_tie
from bisect_trt.compare import OUTPUT_BOUND, as_numbers
from bisect_trt.graph.cut import ancestors
from bisect_trt.tensors.dtypes import is_text
from bisect_trt.tensors.spec import Array

# One choice may replace half of fewer rows than this.
_FEWEST_ROWS = 8
# Each is compared with all rows of the other tensor.
_MOST_SOUGHT = 32


def is_unlike(case: Case, name: str, actual: Array, expected: Array) -> bool:
    if is_text(expected.dtype) or is_text(actual.dtype) or not np.isfinite(as_numbers(expected)).all():
        return False
    if not any(is_tie(case, node) for node in ancestors(case.graph, [name])):
        return False
    if not np.isfinite(as_numbers(actual)).all():
        return True
    has_rows = expected.ndim > 1 and actual.shape[-1:] == expected.shape[-1:]
    width = expected.shape[-1] if has_rows and expected.size >= _FEWEST_ROWS * expected.shape[-1] > 0 else 1
    # A row of indices may come in any order.
    got, true = (np.sort(as_numbers(each).astype(float).reshape(-1, width)) for each in (actual, expected))
    return _are_mostly_missing(got, true) or _are_mostly_missing(true, got)


def _are_mostly_missing(rows: Array, among: Array) -> bool:
    if len(rows) < _FEWEST_ROWS:
        return False
    sought = rows[:: len(rows) // _MOST_SOUGHT + 1]
    gaps = np.array([np.linalg.norm(among - row, axis=1).min(initial=np.inf) for row in sought])
    return bool((gaps > OUTPUT_BOUND * np.linalg.norm(sought, axis=1)).mean() > 1 / 2)

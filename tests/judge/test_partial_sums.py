"""The judge skips an emulation that does not run, so each layout of a product has to be seen to work."""

import numpy as np
import pytest

from bisect_trt.backends.reference import Program
from bisect_trt.graph.load import load_model
from bisect_trt.judge.partial_sums import with_partial_sums_rounded
from tests.judge.test_judge import case


@pytest.mark.parametrize(
    ("call", "x", "w", "opset"),
    [
        ("MatMul", (3, 80), (80,), 9),
        ("MatMul", (2, 3, 80), (2, 80, 5), 18),
        ("Gemm", (3, 80), (80, 5), 18),
        ("Gemm<transA=1, transB=1>", (80, 3), (5, 80), 18),
        ("Conv<group=2>", (1, 40, 4), (6, 20, 4), 9),
        ("Conv", (1, 3, 3, 4, 5), (2, 3, 3, 4, 5), 18),
        ("ConvTranspose", (1, 80, 1, 1), (80, 3, 1, 1), 18),
        ('Einsum<equation="ab,bc">', (3, 80), (80, 5), 18),
        ('Einsum<equation="...ahd, h...cd -> ...ac">', (2, 3, 8, 10), (8, 2, 5, 10), 18),
    ],
)
def test_noise_runs_along_the_axes_that_are_summed_over(call, x, w, opset):
    weights = {"w": np.ones(w)}
    model, feeds = case(f"y = {call}(x, w)", opset=opset, weights=weights, x=np.ones(x, np.float32))
    graph = load_model(model).fitted(feeds)
    noisy = with_partial_sums_rounded(graph, {"y": (w, 0.1)})
    exact, moved = (Program(each, ["y"]).run(feeds)["y"] for each in (graph, noisy))
    # Every element adds up the same terms, so noise along any other axis would set them apart.
    np.testing.assert_allclose(moved, moved.flat[0], rtol=1e-5)
    assert 1e-4 < abs(moved.flat[0] / exact.flat[0] - 1) < 0.5

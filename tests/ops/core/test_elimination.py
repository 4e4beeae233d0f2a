import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.one_node import OneNode
from support.onnx_models import run


@pytest.mark.parametrize(
    "x",
    [
        noise(3, 2, 7, 7),
        noise(9, 9, dtype=np.float64),
        np.float32([[0, 0, 2], [3, 0, 0], [0, 5, 0]]),
        np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]),
        np.float32([[1, 2], [np.nan, 4]]),
        noise(2, 150, 150, dtype=np.float64),
        noise(2, 1, 1),
        noise(2, 0, 0),
    ],
)
@pytest.mark.parametrize("free", [[], range(4)])
def test_determinants(x, free):
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(OneNode("Det", x, free=free).run()[0], np.linalg.det(x), 1e-4)


def test_a_determinant_does_not_overflow_on_the_way():
    x = np.diag(np.float32([1e30, 1e30, 1e-30, 1e-30]))
    assert_same(run("y = Det(x)", {"x": x}), [1.0])

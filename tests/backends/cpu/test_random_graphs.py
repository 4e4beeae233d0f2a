import pytest
from support.random_graphs import random_graph


@pytest.mark.parametrize("seed", range(120))
def test_float32(seed):
    source, calls = random_graph(seed)
    source.check(*calls, tolerance=5e-5)


@pytest.mark.parametrize("seed", range(1000, 1020))
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-2), ("float64", 1e-12)])
def test_other_floats(seed, dtype, tolerance):
    source, calls = random_graph(seed, dtype)
    source.check(*calls, tolerance=tolerance)

"""float32 on tensor cores is as accurate as FMAs, over the whole range."""

import numpy as np
import pytest
from support.built import Built

from planish.ops.core import linear
from planish.ops.nn import attention


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def multiplied(gpu, x, w, precision=None):
    source = Built(lambda x: linear.matmul(x, x.graph.weight(w)), x=list(x.shape))
    return source.program(gpu, precision).run({"x": x})["y0"]


def with_fmas(x, w):
    total = np.zeros((len(x), w.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for left, right in zip(x.T.astype(float), w.astype(float), strict=True):
            total = (total + np.outer(left, right)).astype(np.float32)
    return total


def error(got, x, w):
    exact = x.astype(float) @ w.astype(float)
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("sign", [np.positive, np.abs])
@pytest.mark.parametrize(
    ("left", "right"),
    [(1, 1), (1e-42, 1e30), (1e25, 1e-37), (1e-20, 1e-20), (3e11, 3e11), (1e37, 1e-30)],
)
def test_matmuls_at_every_scale(gpu, left, right, sign):
    x, w = (
        sign(normal(40, 192) * np.float32(left)),
        sign(normal(192, 24, seed=1) * np.float32(right)),
    )
    assert error(multiplied(gpu, x, w), x, w) <= 1.1 * error(with_fmas(x, w), x, w)


@pytest.mark.parametrize("depth", [70, 1600])
def test_special_values_reach_their_own_results_alone(gpu, depth):
    x, w = normal(40, depth), normal(depth, 24, seed=1) / 8
    clean = multiplied(gpu, x, w)
    quiet = np.array(0x7FFFFFFF, np.int32).view(np.float32)
    x[:5, 3] = np.inf, -np.inf, np.nan, quiet, np.finfo(np.float32).max
    w[3, :2], w[9, 2] = (0, 1e-44), np.inf
    got = multiplied(gpu, x, w)
    np.testing.assert_allclose(got, with_fmas(x, w), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(got[5:, 3:], clean[5:, 3:], rtol=0, atol=0 if depth < 100 else 1e-5)


def test_attention_with_huge_and_special_values(gpu):
    shape = [1, 1, 70, 64]
    source = Built(lambda q, k, v: attention.attend(q, k, v).output, q=shape, k=shape, v=shape)
    q, k, v = (normal(*shape, seed=seed) for seed in range(3))
    q[..., 0, :] *= 1e30
    q[..., 1, 0], v[..., 5, 0], v[..., 6, 1] = np.nan, 3e38, np.inf
    feeds = {"q": q, "k": k, "v": v}
    got = source.program(gpu).run(feeds)["y0"]
    np.testing.assert_allclose(got, source.expected(feeds)[0], rtol=2e-5, atol=2e-6)


def test_tf32_is_used_only_if_asked_for(card):
    x, w = normal(128, 256), normal(256, 128, seed=1)
    assert error(multiplied(card, x, w), x, w) < 4e-7
    assert 1e-5 < error(multiplied(card, x, w, "tf32"), x, w) < 1e-3

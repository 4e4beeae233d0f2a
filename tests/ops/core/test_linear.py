import numpy as np
import pytest
from support.arrays import assert_same, noise
from support.onnx_models import agree, attributes, run

from planish import PlanishError


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul_of_every_rank(shapes):
    a, b = (noise(*shape) for shape in shapes)
    assert_same(run("y = MatMul(a, b)", {"a": a, "b": b}), [a @ b])


def test_integer_matmuls_are_exact():
    a, b = np.array([[2**31 + 1, 3]]), np.array([[2**30 + 1], [-5]])
    assert_same(run("y = MatMul(a, b)", {"a": a, "b": b}), [a @ b])


@pytest.mark.parametrize("bias", [(), (4,), (3, 1), (3, 4)])
def test_gemm(bias):
    node = "y = Gemm<transA=1, transB=1, alpha=0.5, beta=-2.0>(a, b, c)"
    agree(node, {"a": noise(5, 3)}, opset=7, b=noise(4, 5), c=noise(*bias))


def test_gemm_ignores_c_when_beta_is_zero():
    assert_same(run("y = Gemm<beta=0.0>(a, a, c)", {"a": [[2.0]], "c": [np.nan]}), [[[4.0]]])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,kl,jk->li", [(2, 3), (4, 5), (3, 4)]),
        ("iij,k->jk", [(3, 3, 2), (4,)]),
        ("bA", [(2, 3)]),
        ("ij,ij->", [(2, 3), (2, 3)]),
        ("i...,i->...", [(3, 2, 4), (1,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes):
    feeds = {f"x{k}": noise(*shape) for k, shape in enumerate(shapes)}
    got = run(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    assert_same(got, [np.einsum(equation, *feeds.values())])


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "i", "ij->ik", "ij->ii", "i1"])
def test_a_bad_equation_is_named(equation):
    with pytest.raises(PlanishError, match=equation):
        run(f'y = Einsum<equation="{equation}">(x)', {"x": noise(2, 2)})


def random_window(rng, rank):
    def draw(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    return draw(1, 4), {
        "strides": draw(1, 3),
        "dilations": draw(1, 2),
        "pads": draw(0, 2, 2 * rank),
    }


def images(rng, channels, rank):
    return [{"x": noise(batch, channels, *rng.integers(7, 13, rank))} for batch in (2, 1)]


@pytest.mark.parametrize("seed", range(12))
def test_conv(seed):
    rng, rank, group = np.random.default_rng(seed), seed % 3 + 1, seed % 2 + 1
    kernel, window = random_window(rng, rank)
    if seed >= 8:
        window = {"strides": window["strides"], "auto_pad": ["SAME_UPPER", "SAME_LOWER"][seed % 2]}
    node = f"y = Conv{attributes(group=group, **window)}(x, w, b)"
    weights = {"w": noise(6, 2, *kernel), "b": noise(6)}
    agree(node, *images(rng, 2 * group, rank), tolerance=1e-4, **weights)


def test_same_padding_allows_for_dilation():
    feeds, weights = {"x": noise(1, 2, 9, 6)}, noise(3, 2, 2, 3)
    steps = "strides=[1, 2], dilations=[3, 2]"
    got = run(f'y = Conv<auto_pad="SAME_LOWER", {steps}>(x, w)', feeds, w=weights)
    assert_same(got, run(f"y = Conv<pads=[2, 2, 1, 1], {steps}>(x, w)", feeds, w=weights))


@pytest.mark.parametrize("seed", range(24))
def test_conv_transpose(seed):
    rng, rank, group = np.random.default_rng(seed), seed % 3 + 1, seed % 2 + 1
    kernel, window = random_window(rng, rank)
    window["output_padding"] = rng.integers(0, window["strides"]).tolist()
    if seed >= 18:
        window |= {"pads": None, "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"][seed // 2 % 3]}
    node = f"y = ConvTranspose{attributes(group=group, **window)}(x, w, b)"
    weights = {"w": noise(4, 3, *kernel), "b": noise(3 * group)}
    agree(node, *images(rng, 4, rank), tolerance=1e-4, **weights)


@pytest.mark.parametrize("size", [8, 9, 10, 11, 12])
def test_conv_transpose_to_a_given_shape(size):
    node = f"y = ConvTranspose<strides=[2], output_shape=[{size}]>(x, w)"
    agree(node, {"x": noise(1, 2, 5)}, w=noise(2, 3, 3))


def test_a_nan_reaches_only_its_own_window_of_a_transposed_conv():
    feeds = {"x": [[[1.0, np.nan, 1.0]]]}
    [y] = run("y = ConvTranspose<strides=[2]>(x, w)", feeds, w=[[[1.0, 1.0, 1.0]]])
    assert np.flatnonzero(np.isnan(y)).tolist() == [2, 3, 4]


@pytest.mark.parametrize(("length", "taps"), [(9, 4), (2, 4), (0, 3), (5, 1)])
def test_a_causal_conv_carries_its_state_with_every_size_symbolic(length, taps):
    x, w, b, past = noise(2, 3, length), noise(3, 1, taps), noise(3), noise(2, 3, 2 * taps - 2)
    whole = np.concatenate([past, x], 2)
    z = sum(w[:, :, j] * whole[..., 2 * j : 2 * j + length] for j in range(taps)) + b[:, None]
    node = 'y, state = CausalConvWithState<dilation=2, activation="silu">(x, w, b, past)'
    got = run(node, {"x": x, "w": w, "b": b, "past": past}, opset=29)
    assert_same(got, [z / (1 + np.exp(-z)), whole[..., length:]])


def test_a_matmul_that_divides_is_checked_only_where_it_has_elements():
    nodes = "p = MatMul(x, w) divisor = Cast<to=7>(p) y = Mod(c, divisor)"
    ones = np.ones((50, 7), np.float32)
    assert_same(run(nodes, {"x": ones}, w=ones.T, c=100), [np.full((50, 50), 2)])


def test_a_very_long_matmul_does_not_drift():
    feeds = {"x": np.full((2, 300_000), 0.1, np.float32), "w": np.ones((300_000, 3), np.float32)}
    assert_same(run("y = MatMul(x, w)", feeds), [np.full((2, 3), 30_000, np.float32)], 5e-5)


def test_an_empty_slice_of_a_matmul():
    nodes = "p = Conv(x, w) y = Slice(p, zero, zero, last)"
    got = run(nodes, {"x": noise(2, 8, 5)}, fixed=["x"], w=noise(34, 8, 3), zero=[0], last=[2])
    assert_same(got, [np.zeros((2, 34, 0), np.float32)])


def test_a_matmul_of_integers_with_fractional_factors_truncates_once():
    feeds = {"a": [[1]], "b": [[3]], "c": [1]}
    assert_same(run("y = Gemm<alpha=0.5, beta=0.5>(a, b, c)", feeds), [[[2]]])

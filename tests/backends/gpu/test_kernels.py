"""Each family of kernels against the evaluator."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from fuzz import graphs
from support.attention import softmax
from support.awkward import INTEGERS, awkward
from support.built import Built, weight

from planish.backends.gpu.schedules import depthwise, gemv, rows, tilings
from planish.ir import expr, scalar
from planish.ir.dtypes import DType
from planish.ir.reductions import Zeroed, reductions_in
from planish.ir.scalar import Op
from planish.ops.core import elementwise, linear, reduction, scans, scatter, views
from planish.ops.nn import activations
from planish.ops.nn.attention import attend, rotate
from planish.ops.nn.pooling import average_pool

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
BITWISE = [Op.and_, Op.or_, Op.xor, Op.shl, Op.shr]
BINARY = [Op.add, Op.sub, Op.mul, Op.div, Op.rem, Op.min, Op.max, Op.eq, Op.lt, Op.le]
EXACT_UNARY = [Op.neg, Op.abs, Op.floor, Op.ceil, Op.trunc, Op.rint, Op.sqrt]


def listing(program):
    [runner] = program._variants[0].runners.values()
    return runner.code.listing()


def run_pairs(gpu, dtype, function):
    """Return the results, and the evaluator's, for every pair of awkward values."""
    x, y = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    source = Built(function, x=(dtype, [len(x)]), y=(dtype, [len(x)]))
    feeds = {"x": x, "y": y}
    return zip(source.program(gpu).run(feeds).values(), source.expected(feeds), strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(gpu, seed):
    graphs.check(seed, gpu)


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32", "float64"])
def test_exact_operations_are_exact(gpu, dtype):
    unary = [Op.neg, Op.abs, Op.not_] if dtype in INTEGERS else EXACT_UNARY
    binary = BINARY + BITWISE * (dtype in INTEGERS)

    def every(x, y):
        results = [elementwise.apply(op, x) for op in unary]
        return results + [elementwise.apply(op, x, y) for op in binary]

    for op, (got, want) in zip(unary + binary, run_pairs(gpu, dtype, every), strict=True):
        np.testing.assert_array_equal(got, want, strict=True, err_msg=op)
        if op not in (Op.min, Op.max):
            assert (np.signbit(got) == np.signbit(want))[want == 0].all(), op


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_within_a_few_last_places(gpu, dtype):
    ops = sorted(scalar.TRANSCENDENTALS)

    def every(x, y):
        return [elementwise.apply(op, *(x, y)[: 1 + (op is Op.pow)]) for op in ops]

    limits = np.finfo(dtype)
    for op, (got, want) in zip(ops, run_pairs(gpu, dtype, every), strict=True):
        np.testing.assert_allclose(got, want, 8 * limits.eps, limits.smallest_subnormal, err_msg=op)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float64"])
def test_casts(gpu, dtype):
    types = [to for to in DType if to is not DType.string]
    results = run_pairs(gpu, dtype, lambda x, y: [elementwise.cast(x, to) for to in types])
    for got, want in results:
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got.astype(float), want.astype(float), str(want.dtype))


@pytest.mark.parametrize(("dtype", "rows"), [("float32", "n"), ("float16", 70), ("bfloat16", "n")])
def test_matmuls(check_every_candidate, monkeypatch, dtype, rows):
    monkeypatch.setattr(tilings, "_MOST_TUNED", None)

    def dense(x, y):
        return elementwise.apply(Op.add, linear.matmul(x, weight(x, 776, 130)), y)

    source = Built(dense, x=(dtype, [rows, 776]), y=(dtype, [rows, 130]))
    tried = check_every_candidate(source, {"n": 70}, tolerance=TOLERANCES[dtype])
    assert tried > 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_persistent_matmuls(gpu, check_every_candidate, monkeypatch, dtype):
    if dtype == "bfloat16" and gpu.hardware.target.interpreted:
        pytest.skip("only a card's TMA stores tell it from float16")
    persistent = [tiling for tiling in tilings._HALF if tiling.persistent]
    monkeypatch.setattr(tilings, "_HALF", persistent)
    monkeypatch.setattr(tilings, "_SHALLOW", ())
    monkeypatch.setattr(tilings, "_MOST_TUNED", None)
    rows = 128 * gpu.hardware.target.processors + 50

    def dense(x):
        matmul = linear.matmul(x, weight(x, 136, 264))
        return elementwise.apply(Op.add, matmul, weight(x, 264))

    source = Built(dense, x=(dtype, [rows, 136]))
    assert check_every_candidate(source, tolerance=TOLERANCES[dtype]) == len(persistent)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("channels", [3, 64])
def test_convolutions(check_every_candidate, dtype, channels):
    def two_layers(x):
        for filters, stride in (channels, 1), (24, 2):
            windows = [linear.Window(3, stride, before=1, after=1)] * 2
            x = linear.conv(x, weight(x, filters, x.shape[1], 3, 3), windows)
        return x

    source = Built(two_layers, x=(dtype, ["n", 3, "h", 9]))
    check_every_candidate(source, {"n": 2, "h": 7}, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "shape", "window", "candidates"),
    [
        ("float16", [2, 5, 14, 72], linear.Window(7, before=3, after=3), 4),
        ("float32", ["n", 6, 16, 40], linear.Window(3, 2, after=1), 2),
        ("bfloat16", [2, 24, 200], linear.Window(4, before=3), 4),
        ("float16", [2, 6, 12, 24], linear.Window(3, dilation=2, before=2, after=2), 1),
        ("float16", [2, 6, 11, 24], linear.Window(3, before=1, after=1), 1),
    ],
)
def test_depthwise_convolutions(
    check_every_candidate, monkeypatch, dtype, shape, window, candidates
):
    monkeypatch.setattr(depthwise, "_FEWEST_OUTPUTS", 0)
    channels, windows = shape[-1], [window] * (len(shape) - 2)

    def channels_last(x):
        planes = views.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
        filters = weight(x, channels, 1, *(each.size for each in windows))
        y = activations.activate(activations.gelu, linear.conv(planes, filters, windows, channels))
        return views.transpose(y, [0, *range(2, x.rank), 1])

    source = Built(channels_last, x=(dtype, shape))
    assert check_every_candidate(source, {"n": 3}, tolerance=TOLERANCES[dtype]) == candidates


@pytest.mark.parametrize(
    ("dtype", "groups", "size", "stride"),
    [("float16", 16, 4, 1), ("bfloat16", 6, 8, 2), ("float32", 4, 3, 1), ("float32", 8, 8, 1)],
)
def test_grouped_convolutions_keep_their_groups_apart(gpu, dtype, groups, size, stride):
    channels, windows = groups * size, [linear.Window(3, stride, before=1, after=1)] * 2

    def block(x):
        filters = weight(x, channels, size, 3, 3)
        y = linear.conv(views.transpose(x, [0, 3, 1, 2]), filters, windows, groups)
        return reduction.reduce(Op.add, activations.activate(activations.gelu, y), [2])

    source = Built(block, x=(dtype, [2, 5, 9, channels]))
    feeds = source.feeds()
    feeds["x"][0, 2, 2, 1], feeds["x"][1, 0, 6, -1] = np.nan, np.inf
    source.check({}, feeds, device=gpu, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_residual_and_its_norm_are_one_kernel(gpu, dtype):
    def block(x, y, gate):
        total = elementwise.pointwise(lambda a, b, g: a + g * b, x, y, gate)
        normal = elementwise.cast(reduction.standardize(total, [1], 1e-5), x.dtype)
        return total, elementwise.pointwise(lambda a, g: a * (1 + g), normal, gate)

    source = Built(block, x=(dtype, ["n", 96]), y=(dtype, ["n", 96]), gate=(dtype, [96]))
    program = source.check({"n": 37}, device=gpu, tolerance=TOLERANCES[dtype])
    assert len([*filter(None, listing(program))]) == 1


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_norms_and_rotations_of_q_and_k_are_one_kernel(gpu, interleaved):
    def block(x, cos, sin):
        def rotated(first, count):
            heads = views.strided(x, {1: (first, count, 1)})
            normal = elementwise.cast(reduction.standardize(heads, [3], 1e-5), x.dtype)
            scaled = elementwise.apply(Op.mul, normal, weight(x, 64, seed=first))
            return rotate(scaled, cos, sin, interleaved=interleaved)

        return attend(rotated(0, 4), rotated(4, 2), views.strided(x, {1: (6, 2, 1)})).output

    table = ("bfloat16", [1, "n", 32])
    source = Built(block, x=("bfloat16", [1, 8, "n", 64]), cos=table, sin=table)
    program = source.check({"n": 9}, device=gpu, tolerance=4 * TOLERANCES["bfloat16"])
    assert len(listing(program)) == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_neighbours_are_swapped_in_registers(gpu, dtype):
    def swapped(x):
        pairs = views.reshape(x, [x.shape[0], 21, 2])
        real, imaginary = views.split_evenly(pairs, 2, 2)
        turned = views.concat([elementwise.apply(Op.neg, imaginary), real], 2)
        return elementwise.apply(Op.add, x, views.reshape(turned, x.shape))

    [text] = listing(Built(swapped, x=(dtype, ["n", 42])).check({"n": 5}, device=gpu, tolerance=0))
    assert "tl.split" in text


def test_a_window_far_longer_than_its_input_takes_few_steps(gpu):
    windows = [linear.Window(1280, 1280, before=before, overhang=True) for before in (0, 2)]
    source = Built(lambda x: average_pool(x, windows, count_padding=False), x=[2, 3, 7, 5])
    x = source.feeds()["x"]
    [got] = source.program(gpu).run({"x": x}).values()
    np.testing.assert_allclose(got, x.mean((2, 3), keepdims=True), atol=1e-6)
    assert [r.extent for node in source.kernels() for r in reductions_in(node.body)] == [49]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_row_of_any_number_is_a_gemv(gpu, monkeypatch, dtype):
    monkeypatch.setattr(gemv, "_FEWEST_PLAIN_WEIGHTS", 0)
    outputs = 4 * gpu.target.processors + 1

    def dense(x, y):
        return elementwise.apply(Op.add, linear.matmul(x, weight(x, 2100, outputs)), y)

    source = Built(dense, x=(dtype, ["b", "n", 2100]), y=(dtype, ["b", "n", outputs]))
    calls = {"b": 1, "n": 1}, {"b": 2, "n": 1}
    [runner] = (
        source.check(*calls, device=gpu, tolerance=TOLERANCES[dtype])._variants[0].runners.values()
    )
    texts = [x.choices[0].candidate.routines[0].source.text for x in runner.shapes.values()]
    assert ["tl.dot" in text for text in texts] == [False, True]


@pytest.mark.parametrize(("taps", "side", "kernels"), [(3, 8, 3), (1, 8, 2), (3, 4, 2)])
def test_fed_filters_are_packed_if_many_rows_would_gather_them(gpu, taps, side, kernels):
    def two_layers(x, filters):
        x = linear.conv(x, weight(x, 16, 16, 1, 1), [linear.Window(1)] * 2)
        return linear.conv(x, filters, [linear.Window(taps, before=taps // 2, after=taps // 2)] * 2)

    shapes = {"x": [1, 16, side, side], "filters": [24, 16, taps, taps]}
    source = Built(two_layers, **{name: ("float16", shape) for name, shape in shapes.items()})
    assert len(listing(source.check(device=gpu, tolerance=TOLERANCES["float16"]))) == kernels


def test_matmuls_with_one_input_become_one(gpu):
    def siblings(x):
        matmuls = [linear.matmul(x, weight(x, 24, n, seed=n)) for n in (8, 16, 40)]
        matmuls[1] = elementwise.apply(Op.add, matmuls[1], weight(x, 16))
        return views.concat(matmuls, -1)

    program = Built(siblings, x=["n", 24]).check({"n": 5}, {"n": 0}, device=gpu)
    assert sum("tl.dot" in text for text in listing(program)) == 1


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 1), ("float32", 20), ("bfloat16", 20)])
def test_matmuls_with_fed_weights_become_one(gpu, check_every_candidate, dtype, rows):
    def siblings(x, a, b, c, bias):
        matmuls = [linear.matmul(x, w) for w in (a, views.transpose(b, [1, 0]), c)]
        matmuls[1] = elementwise.apply(Op.add, matmuls[1], bias)
        return views.concat(matmuls, -1)

    shapes = {"x": [rows, 40], "a": [40, 8], "b": [16, 40], "c": [40, 72], "bias": [16]}
    source = Built(siblings, **{name: (dtype, shape) for name, shape in shapes.items()})
    check_every_candidate(source, tolerance=TOLERANCES[dtype])
    assert len(listing(source.program(gpu))) == 2


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gate_is_one_kernel(gpu, check_every_candidate, dtype):
    def gated(x):
        a, b = views.split_evenly(linear.matmul(x, weight(x, 64, 400)), 1, 2)
        return elementwise.apply(Op.mul, a, activations.activate(activations.gelu, b))

    source = Built(gated, x=(dtype, [170, 64]))
    check_every_candidate(source, tolerance=2 * TOLERANCES[dtype])
    assert len(listing(source.program(gpu))) == 1


def test_a_group_norm_of_channels_last_data_is_three_kernels(gpu):
    def group_norm(x):
        groups = views.reshape(views.transpose(x, [0, 3, 1, 2]), [x.shape[0], 4, 3 * 20 * 24])
        normal = views.reshape(reduction.standardize(groups, [2], 1e-5), [x.shape[0], 12, 20, 24])
        return views.transpose(normal, [0, 2, 3, 1])

    source = Built(group_norm, x=["n", 20, 24, 12])
    program = source.check({"n": 2}, device=gpu)
    assert len(listing(program)) == 3
    x = source.feeds(n=1)["x"]
    np.testing.assert_allclose(
        program.run({"x": x + 80000})["y0"], source.expected({"x": x})[0], atol=2e-2
    )


def attention(q, k, v, bias, zeroed=Zeroed.none):
    scores = linear.matmul(
        elementwise.pointwise(lambda a: a * 0.25, q), views.transpose(k, [0, 2, 1])
    )
    return linear.matmul(softmax(elementwise.apply(Op.add, scores, bias), zeroed), v)


@pytest.mark.parametrize("zeroed", Zeroed)
@pytest.mark.parametrize(
    ("dtype", "head"), [("float32", 8), ("float16", 40), ("bfloat16", 64), ("float16", 256)]
)
def test_attention_with_masked_rows(check_every_candidate, dtype, head, zeroed):
    keys = (dtype, [2, "k", head])
    inputs = {"q": (dtype, [2, 19, head]), "k": keys, "v": keys, "bias": (dtype, [19, "k"])}
    source = Built(partial(attention, zeroed=zeroed), **inputs)
    feeds = source.feeds(k=150)
    bias = feeds["bias"]
    bias[0], bias[1, :140], bias[2, 5], bias[3, 70] = -np.inf, -np.inf, np.nan, np.inf
    if dtype != "float16":
        bias[4] = ml_dtypes.finfo(dtype).min
    check_every_candidate(source, feeds, {"k": 0}, tolerance=4 * TOLERANCES[dtype])


@pytest.mark.parametrize(("head", "width"), [(40, 40), (64, 16), (16, 128)])
def test_attention_in_one_step(check_every_candidate, head, width):
    shapes = {"q": [2, 70, head], "k": [2, 77, head], "v": [2, 77, width], "bias": [70, 77]}
    source = Built(attention, **{name: ("float16", shape) for name, shape in shapes.items()})
    check_every_candidate(source, tolerance=4 * TOLERANCES["float16"])


@pytest.mark.parametrize(
    ("head", "width", "candidates"), [(256, 256, 2), (200, 32, 2), (320, 512, 6)]
)
def test_attention_with_wide_heads(check_every_candidate, head, width, candidates):
    shapes = {"q": [2, 140, head], "k": [2, 150, head], "v": [2, 150, width], "bias": [140, 150]}
    source = Built(attention, **{name: ("float16", shape) for name, shape in shapes.items()})
    assert check_every_candidate(source, tolerance=4 * TOLERANCES["float16"]) == candidates


@pytest.mark.parametrize(("dtype", "kernels"), [("float16", 1), ("float32", 2)])
def test_float32_keys_are_transposed_first(gpu, dtype, kernels):
    shapes = {"q": [2, 40, 48], "k": [2, 45, 48], "v": [2, 45, 48], "bias": [40, 45]}
    source = Built(attention, **{name: (dtype, shape) for name, shape in shapes.items()})
    program = source.check(device=gpu, tolerance=4 * TOLERANCES[dtype])
    assert len(listing(program)) == kernels


def test_gelu_is_within_one_float16_step_everywhere(gpu):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    source = Built(lambda x: activations.activate(activations.gelu, x), x=("float16", [1 << 16]))
    [got] = source.program(gpu).run({"x": x}).values()
    with np.errstate(invalid="ignore"):
        want = np.array([v / 2 * math.erfc(-v / math.sqrt(2)) for v in x.tolist()], np.float16)
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-10, atol=2**-23)


def test_gelu_spelled_with_tanh_is_within_one_float16_step_everywhere(gpu):
    def gelu(a):
        return a * 0.5 * (expr.apply(Op.tanh, (a + a * a * a * 0.044715) * 0.7978846) + 1)

    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    source = Built(lambda x: elementwise.pointwise(gelu, x), x=("float16", [1 << 16]))
    [got], a = source.program(gpu).run({"x": x}).values(), x.astype(float)
    with np.errstate(all="ignore"):
        want = (a * 0.5 * (np.tanh((a + a**3 * 0.044715) * 0.7978846) + 1)).astype(np.float16)
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-10, atol=2**-23)


def test_a_long_sum_across_memory_is_serial_or_shared(check_every_candidate, monkeypatch):
    monkeypatch.setattr(rows, "_ENOUGH_OUTPUTS", 0)
    source = Built(lambda x: reduction.mean(x, [1]), x=("float16", [3, 49, 40]))
    assert check_every_candidate(source, tolerance=1e-3) == 2


def test_scaled_softmax_of_a_masked_row_is_uniform(gpu):
    def scaled(x):
        return reduction.softmax(elementwise.pointwise(lambda a: a * 0.3, x), [-1])

    Built(scaled, x=[2, 50]).check({"x": np.full((2, 50), -3.4e38, np.float32)}, device=gpu)


@pytest.mark.parametrize("length", [4, 768, 70_000])
def test_standardizing_values_with_a_large_mean(gpu, length):
    x = (80000 + np.arange(2 * length).reshape(2, length) % 4).astype(np.float32)
    source = Built(lambda x: reduction.standardize(x, [1], 1e-5), x=[2, "n"])
    [got] = source.program(gpu).run({"x": x}).values()
    np.testing.assert_allclose(got, (x - 80001.5) / np.sqrt(1.25 + 1e-5), atol=1e-4)


@pytest.mark.parametrize("op", [Op.add, Op.mul, Op.min, Op.max])
@pytest.mark.parametrize("dtype", ["int8", "int64", "float32", "bfloat16"])
def test_scans_reductions_and_scatters(gpu, op, dtype):
    def three(x):
        places = x.graph.weight(np.arange(600) * 7 % 250)
        scattered = scatter.scatter(x, x, lambda row, i: (row, places[i]), op)
        return scans.cumulative(op, x, 1), reduction.reduce(op, x, [1]), scattered

    x = np.random.default_rng(0).choice([-1, 1], (3, 600)).astype(dtype)
    x[1, 550] = 3 if dtype in INTEGERS else np.nan
    Built(three, x=(dtype, [3, 600])).check({"x": x}, device=gpu, tolerance=0)


def test_the_last_update_wins(gpu):
    def overwrite(x):
        places = x.graph.weight(np.arange(700) % 9)
        return scatter.scatter(x, x, lambda i: (places[i],), None)

    Built(overwrite, x=[700]).check({"x": np.arange(700, dtype=np.float32)}, device=gpu)


def test_sizes_past_32_bits(gpu):
    def counted(start):
        [first] = start.graph.sizes(start)
        return start.graph.map([5], DType.int64, lambda i: (first + i * 3) // 7)

    calls = [{"start": np.array([n])} for n in (-20, 1 << 40, -(1 << 33))]
    Built(counted, start=("int64", [1])).check(*calls, device=gpu)

"""Every scalar operation and cast, in vectors and in their tails, against the evaluator."""

import itertools
import math

import numpy as np
import pytest
from support.built import Built

import planish
from planish.ir import expr, scalar
from planish.ir.dtypes import DType
from planish.ir.scalar import TRANSCENDENTALS, Op
from planish.ops.core import elementwise

FLOATS = [0, -0.0, 1, -1, 0.5, -2.5, 3.5, 1e-40, 65520, -7e4, 3e9, -1e19, 3e38, math.inf, -math.inf]
BITWISE = {Op.not_, Op.and_, Op.or_, Op.xor, Op.shl, Op.shr}
BINARY = set(list(Op)[list(Op).index(Op.add) :])


def awkward(dtype):
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.array([*FLOATS, math.nan, 1 + 2**-11 + 2**-40]).astype(dtype.numpy)
    low, high = dtype.limits
    return (
        np.array([0, 1, 2, 7, 8, 63, 64, 100, -1, -3, high, low], object)
        .clip(low, high)
        .astype(dtype.numpy)
    )


def run_all(functions, dtype):
    """Apply each function to all pairs of awkward values."""

    def graph(x, y):
        made = []
        for function in functions:
            result = function(x[0], y[0]).dtype
            made.append(elementwise.pointwise(function, x, y, dtype=result))
        return made

    x, y = (
        np.array(side) for side in zip(*itertools.product(awkward(dtype), repeat=2), strict=True)
    )
    source, feeds = (
        Built(graph, x=(dtype.numpy, ["n"]), y=(dtype.numpy, ["n"])),
        {"x": x[:-1], "y": y[:-1]},
    )
    return zip(source.program().run(feeds).values(), source.expected(feeds), strict=True)


@pytest.mark.parametrize(
    "name", ["float32", "float64", "int8", "uint8", "int32", "int64", "uint64"]
)
def test_operations(name):
    dtype = DType[name]
    excluded = BITWISE if dtype.is_float else {*TRANSCENDENTALS, Op.sqrt}
    ops = [op for op in Op if op not in excluded]
    functions = [lambda x, y, op=op: expr.apply(op, *(x, y)[: 1 + (op in BINARY)]) for op in ops]
    for op, (got, want) in zip(ops, run_all(functions, dtype), strict=True):
        if op in TRANSCENDENTALS:
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-44, err_msg=op)
        else:
            np.testing.assert_array_equal(got, want, err_msg=op, strict=True)
        if got.dtype.kind == "f" and op not in (Op.min, Op.max):
            assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0])), op


@pytest.mark.parametrize(
    "name", ["float32", "float64", "bool", "int8", "uint32", "int64", "uint64"]
)
def test_casts(name):
    names = "bool int8 uint8 int32 int64 uint64 float16 bfloat16 float32 float64"
    functions = [lambda x, _, to=DType[to]: expr.cast(x, to) for to in names.split()]
    for to, (got, want) in zip(names.split(), run_all(functions, DType[name]), strict=True):
        np.testing.assert_array_equal(got, want, err_msg=to, strict=True)


def test_powers_are_within_one_unit_in_the_last_place_and_whole_ones_exact():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 0x7F800000, 100_000, np.uint32).view(np.float32)
    x[::2] = rng.uniform(0.5, 2, 50_000)
    y = (rng.uniform(-152, 127, x.size) / np.log2(x + (x == 1), dtype=float)).astype(np.float32)
    program = Built(lambda x, y: elementwise.power(x, y), x=["n"], y=["n"]).program()
    [got] = program.run({"x": x, "y": y}).values()
    np.testing.assert_array_max_ulp(got, (x.astype(float) ** y).astype(np.float32), 1)
    x, y = np.mgrid[-10:11, 0:8].reshape(2, -1)
    [got] = program.run({"x": x.astype(np.float32), "y": y.astype(np.float32)}).values()
    np.testing.assert_array_equal(got, x**y)


def random_bits(dtype, count, seed=0):
    x = np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype.numpy)
    return x[np.isfinite(x)]


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
def test_vector_functions_are_within_four_units_in_the_last_place(dtype):
    rng, ops = np.random.default_rng(0), sorted(TRANSCENDENTALS - {Op.pow})
    spread = [rng.uniform(-limit, limit, 30_000) for limit in (0.3, 1, 5, 110, 750, 1e6)]
    edges = [1 + spread[1] ** 9, np.rint(spread[-1] / 2) * np.pi / 2]
    x = np.concatenate([random_bits(dtype, 50_000), *spread, *edges], dtype=dtype.numpy)
    source = Built(lambda x: [elementwise.apply(op, x) for op in ops], x=(dtype.numpy, ["n"]))
    for op, got in zip(ops, source.program().run({"x": x}).values(), strict=True):
        exact = scalar.compute(op, x.astype(float if dtype.bits == 32 else np.longdouble))
        with np.errstate(over="ignore"):
            rounded = exact.astype(dtype.numpy)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], op)
        errors = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
        assert errors.max() <= 4, op


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64])
def test_remainders_are_exact(dtype, device):
    y = random_bits(dtype, 5000)
    counts = np.rint(np.random.default_rng(0).uniform(1, 2, y.size) ** (dtype.bits - 4))
    with np.errstate(over="ignore"):
        multiples = (y * counts).astype(dtype.numpy)
    x, y = np.concatenate([multiples, np.nextafter(multiples, 0), y[::-1]]), np.tile(y, 3)
    typed = dtype.numpy, ["n"]
    source = Built(lambda x, y: elementwise.remainder(x, y, floored=False), x=typed, y=typed)
    source.check({"x": x, "y": y}, device=device, tolerance=0)


def test_a_zero_divisor_is_an_error_and_the_next_call_works():
    program = Built(
        lambda x, y: elementwise.divide(x, y), x=("int32", ["n"]), y=("int32", ["n"])
    ).program()
    x = np.arange(-9, 10, dtype=np.int32)
    with pytest.raises(planish.PlanishError, match="division by zero"):
        program.run({"x": x, "y": x})
    # The idle lanes of the last vector hold zeros, which are nobody's divisors.
    assert program.run({"x": x, "y": np.full_like(x, 2)})["y0"].tolist() == [int(n / 2) for n in x]

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype
from support.arrays import assert_same, noise
from support.onnx_models import agree, run, shaped

from planish import PlanishError

NAN, INF = np.nan, np.inf
EXTREMES = np.float32([-3e38, -1e4, -95, -20, -1, -1e-6, 0, 1e-6, 0.7, 20, 95, 1e4, 3e38, NAN])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Softplus", lambda x: np.logaddexp(0, x)),
        ("Sigmoid", sigmoid),
        ("Swish", lambda x: x * sigmoid(x)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("Celu<alpha=2.0>", lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
        ("Softsign", lambda x: x / (1 + abs(x))),
        ("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
        ("Relu", lambda x: np.maximum(x, 0)),
        ("Sign", np.sign),
        (
            'Gelu<approximate="tanh">',
            lambda x: x * sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        ),
    ],
)
def test_activations_keep_nan_and_do_not_overflow(operator, exact):
    [y] = run(f"y = {operator}(x)", {"x": EXTREMES}, 24)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, exact(np.float64(EXTREMES)), rtol=1e-5, atol=1e-37)


def test_extrema_keep_nan_from_either_side():
    a, b = np.resize(EXTREMES, 37), np.resize(np.float32([1, NAN, -INF]), 37)
    got = run("p = Max(a, b) q = Min(a, b, b) r = Clip(a, low)", {"a": a, "b": b}, low=-2.0)
    assert_same(got, [np.maximum(a, b), np.minimum(a, b), np.maximum(a, np.float32(-2))], 0)


def test_clip_by_attributes_and_by_inputs():
    agree("y = Clip<min=-0.5>(x)", *shaped((7,), (0,)), opset=7)
    agree('y = Clip(x, "", high)', *shaped((7,)), high=0.25)
    agree("y = Clip(x, low, high)", {"x": [1, 5, 9], "low": 6, "high": 4})


def test_division_of_int64_is_exact_and_truncates():
    a, b = [2**62 + 3, -(2**62) - 3, 7, -7, -(2**63)], [5, 5, -2, -2, -1]
    wanted = [(2**62 + 3) // 5, -((2**62 + 3) // 5), -3, 3, -(2**63)]
    assert_same(run("y = Div(a, b)", {"a": a, "b": b}), [wanted])


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod=1>"])
@pytest.mark.parametrize("constant", [False, True])
def test_integer_division_by_zero_is_an_error(operator, constant):
    feeds, constants = ({}, {"b": [1, 0]}) if constant else ({"b": [1, 0]}, {})
    with pytest.raises(PlanishError, match="division by zero"):
        run(f"y = {operator}(a, b)", {"a": [4, 4], **feeds}, **constants)


def test_floored_remainder_has_the_sign_of_the_divisor():
    a, b = np.meshgrid(*[np.float32([-INF, -6, -2.5, -0.0, 0, 3, 7, INF, NAN])] * 2)
    [y] = run("y = Mod(a, b)", {"a": a, "b": b}, 28)
    with np.errstate(all="ignore"):
        wanted = np.mod(a, b)
    assert_same([y], [wanted], 0)
    assert (np.signbit(y) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32])
def test_small_integers_wrap_inside_a_chain(dtype):
    x = np.array([np.iinfo(dtype).max, np.iinfo(dtype).max - 9, 5], dtype)
    got = run("s = Mul(x, x) t = Add(s, x) y = Max(t, seven)", {"x": x}, seven=dtype(7))
    assert_same(got, [np.maximum(x * x + x, dtype(7))])


def test_integers_shrink_by_a_fraction():
    agree("y = Shrink<bias=1.5, lambd=2.5>(x)", {"x": np.int32([-9, -2, 0, 3, 8])})


def test_integer_powers_are_exact():
    got = run("y = Pow(a, b)", {"a": [3, -7, 2, -1, 0], "b": [39, 21, 0, 1001, 5]})
    assert_same(got, [[3**39, -(7**21), 1, -1, 0]])


def test_a_shift_out_of_range_leaves_only_the_sign():
    feeds = {"x": np.int8([-8, -8, -8, 8, 8]), "n": np.int8([2, 8, -1, -3, 100])}
    got = run(
        'a = BitShift<direction="RIGHT">(x, n) b = BitShift<direction="LEFT">(x, n)', feeds, 28
    )
    assert_same(got, [np.int8([-2, -1, -1, 0, 0]), np.int8([-32, 0, 0, 0, 0])])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_mean_of_narrow_floats_does_not_overflow(dtype):
    x = np.array([60000, -50000], dtype)
    assert_same(run("y = Mean(x, x, x, x)", {"x": x}), [x], 0)


def test_a_cast_through_a_narrow_type_rounds():
    got = run("h = Cast<to=10>(x) y = CastLike(h, x)", {"x": [4097.0, 1e5, 1e-9]})
    assert_same(got, [[4096.0, INF, 0.0]], 0)


@pytest.mark.parametrize("shapes", [((3, 1), (1, 4)), ((2, 0), (2, 1)), ((1, 1), (5, 3))])
def test_any_symbolic_size_may_broadcast(shapes):
    a, b = (noise(*shape) for shape in shapes)
    assert_same(run("c = Less(a, b) y = Where(c, b, a)", {"a": a, "b": b}), [np.maximum(a, b)], 0)


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(PlanishError, match=r"\[3\] and \[4\] do not broadcast"):
        run("y = Add(a, b)", {"a": noise(3), "b": noise(4)})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Sqrt(n)", "sqrt does not take int64"),
        ("Add(x, n)", "one type"),
        ("BitwiseAnd(x, x)", "and does not take float32"),
        ('Gelu<approximate="fast">(x)', "approximate 'fast' is not supported"),
    ],
)
def test_misuse_is_named(node, message):
    with pytest.raises(PlanishError, match=message):
        run(f"y = {node}", {"x": [1.0], "n": [1]})


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [
        (np.uint16, np.float16),
        (np.int16, ml_dtypes.bfloat16),
        (np.uint8, ml_dtypes.float8_e4m3fn),
        (ml_dtypes.uint4, ml_dtypes.float4_e2m1fn),
    ],
)
def test_bit_casts_of_narrow_floats(bits, dtype):
    codes = np.arange(2 ** ml_dtypes.iinfo(bits).bits).astype(bits)
    with np.errstate(invalid="ignore"):
        codes = codes[~np.isnan(codes.view(dtype))]
    for x, y in [(codes, codes.view(dtype)), (codes.view(dtype), codes)]:
        [got] = run(f"y = BitCast<to={np_dtype_to_tensor_dtype(y.dtype)}>(x)", {"x": x}, 26)
        assert (got.dtype, got.tobytes()) == (y.dtype, y.tobytes())


def test_an_exponent_is_not_rounded_to_the_type_of_its_base():
    assert_same(run("y = Pow(x, n)", {"x": [-1.0, -2.0], "n": [2**24 + 1, 3]}), [[-1.0, -8.0]])
    assert_same(run("y = Pow(x, n)", {"x": [-2.0]}, n=np.float64(3 + 1e-9)), [[NAN]])


@pytest.mark.parametrize(("to", "step"), [(16, 2.0**-7), (17, 2.0**-3)])
def test_float64_is_rounded_only_once(to, step):
    """Each value is so near a tie that in float32 it would be one."""
    x = np.float64([1 + step / 2 + 2**-40, -1 - 3 * step / 2 + 2**-40, 1 + step / 2, 1e-60, NAN])
    got = run(f"narrow = Cast<to={to}>(x) y = Cast<to=11>(narrow)", {"x": x})
    assert_same(got, [np.float64([1 + step, -1 - step, 1, 0, NAN])], 0)

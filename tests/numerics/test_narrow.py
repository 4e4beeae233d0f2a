import numpy as np
import pytest

from planish.ir import scalar
from planish.ir.dtypes import DType
from planish.ir.evaluator import evaluate
from planish.numerics import narrow
from planish.ops.builder import Builder

EMULATED = [dtype for dtype in DType if narrow.storage(dtype) is not dtype]


def each(function, array, dtype):
    graph = Builder()
    x = graph.input("x", DType.of(array.dtype), array.shape)
    result = graph.map(array.shape, dtype, lambda i: function(x[i]))
    return evaluate(graph.finish([result]), [array])[0]


def assert_same_values(got, want):
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", EMULATED, ids=str)
def test_every_code_decodes(dtype):
    codes = np.arange(1 << dtype.bits).astype(narrow.storage(dtype).numpy)
    got = each(lambda bits: narrow.decode(bits, dtype), codes, dtype.compute)
    with np.errstate(invalid="ignore"):
        assert_same_values(got, codes.view(dtype.numpy).astype(dtype.compute.numpy))


@pytest.mark.parametrize("dtype", EMULATED, ids=str)
def test_encoding_rounds_as_ml_dtypes_does(dtype):
    if dtype.is_integer:
        values = np.arange(256).astype(dtype.compute.numpy)
    else:
        # Every code of every format, every tie between two, and the neighbours of both.
        words = (np.arange(1 << 17)[:, None] << 15) + [-1, 0, 1]
        values = words.ravel().astype(np.uint32).view(np.float32)
    codes = each(lambda x: narrow.encode(x, dtype), values, narrow.storage(dtype))
    assert codes.max() < 1 << dtype.bits
    with np.errstate(invalid="ignore"):
        got = codes.view(dtype.numpy).astype(dtype.compute.numpy)
    assert_same_values(got, scalar.convert(values, dtype))


@pytest.mark.parametrize("dtype", [DType.int4, DType.uint4, DType.int2, DType.uint2], ids=str)
def test_unused_bits_of_an_integer_are_ignored(dtype):
    codes = np.arange(256, dtype=np.uint8)
    got = each(lambda bits: narrow.decode(bits, dtype), codes, dtype.compute)
    np.testing.assert_array_equal(got, codes.view(dtype.numpy).astype(dtype.compute.numpy))


def test_types_that_hardware_has_are_stored_as_they_are():
    for dtype in (DType.bool, DType.int8, DType.uint16, DType.float16, DType.float64):
        assert narrow.storage(dtype) is dtype

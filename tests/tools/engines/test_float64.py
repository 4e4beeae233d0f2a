import ml_dtypes
import numpy as np
import pytest
from support.onnx_text import parse

from planish.tools.engines.float64 import open_float64
from planish.tools.engines.job import Job


@pytest.fixture
def truth(save):
    return lambda text, **feeds: open_float64(Job(str(save(text))))(feeds)


def test_nothing_is_rounded_on_the_way(truth):
    text = """g (float16[1] x, float[1] big) => (float[1] y) {
        wide = Cast <to = 1> (x)
        sum = Add(wide, big)
        narrow = Cast <to = 16> (sum)
        back = Cast <to = 1> (narrow)
        y = Sub(back, big)
    }"""
    result = truth(text, x=np.float16([0.25]), big=np.float32([1e9]))
    assert (result.outputs["y"].tolist(), result.hazards) == ([0.25], ())


def test_quantisation_and_bits_keep_their_meaning(truth):
    text = """g (float[1] x) => (float[1] y, int32[1] bits) {
        small = Cast <to = 17> (x)
        y = Cast <to = 1> (small)
        twice = Add(x, x)
        bits = BitCast <to = 6> (twice)
    }"""
    x = np.float32([1.1])
    outputs = truth(parse(text, 26), x=x).outputs
    assert (outputs["y"], outputs["bits"]) == (1.125, (x + x).view(np.int32))


def test_sizes_come_out_as_in_the_models_own_types(truth):
    text = """g (float[n] x) => (float[?] y) {
        shape = Shape(x)
        size = Cast <to = 1> (shape)
        part = Constant <value_float = 0.7> ()
        scaled = Mul(size, part)
        count = Cast <to = 7> (scaled)
        y = ConstantOfShape(count)
    }"""
    assert truth(text, x=np.zeros(10, "f")).outputs["y"].shape == (7,)


def test_loops_are_widened_too(truth):
    text = """g (float[1] x, float[1] step, int64 n) => (float[1] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)
            w = Add(v, step)
        }>
    }"""
    result = truth(text, x=np.float32([2**30]), step=np.float32([1]), n=np.array(3))
    assert result.outputs["y"].tolist() == [2**30 + 3]


def test_a_mask_is_no_hazard_but_a_nan_that_is_fed_is(truth):
    text = """g (float16[2] x, float[2] mask) => (float16[2] y) {
        narrow = Cast <to = 10> (mask)
        y = Add(x, narrow)
    }"""
    result = truth(text, x=np.float16([np.nan, -99]), mask=np.float32([0, np.finfo("f").min]))
    assert result.hazards == ("The first NaN is in input 'x': 1 of 2 values, such as nan at [0].",)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", "float16"), ("bfloat16", ml_dtypes.bfloat16), ("float", "f")]
)
def test_two_masks_add_up_to_no_overflow(truth, name, dtype):
    mask = np.array([0, ml_dtypes.finfo(dtype).min], dtype)
    text = f"g ({name}[2] a, {name}[2] b) => ({name}[2] y) {{ y = Add(a, b) }}"
    assert truth(text, a=mask, b=mask).hazards == ()

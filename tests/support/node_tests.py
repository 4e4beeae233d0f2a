"""The node tests that ship with onnx."""

import re
import warnings
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

KNOWN_FAILURES = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the part of a window past the padding; planish and ONNX Runtime do not."
    ),
    "dft_inverse(_opset19)?": "Where the result is 0, it expects NumPy's rounding error of 1.9e-7.",
    "logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": (
        "The expansion takes the log of a sum that rounds to 1; onnx's own evaluator fails it too."
    ),
    "bernoulli.*|training_dropout(_default)?(_mask)?": (
        "It expects the numbers of NumPy's random generator, which ONNX does not specify."
    ),
}
"""For each pattern of names, why those tests fail."""


@cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def cases():
    for test in node_tests():
        name = test.name.removeprefix("test_")
        marks = [
            # A random test passes now and then.
            pytest.mark.xfail(reason=reason, strict="random" not in reason, raises=AssertionError)
            for pattern, reason in KNOWN_FAILURES.items()
            if re.fullmatch(pattern, name)
        ]
        yield pytest.param(test, id=name, marks=marks)


def assert_matches(got, want, rtol, atol):
    """As in onnx's own runner, bfloat16 is allowed two units in the last place."""
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_matches(*pair, rtol, atol)
    elif want.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)

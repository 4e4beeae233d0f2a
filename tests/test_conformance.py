"""The node tests that ship with onnx, through `planish.backend`."""

import re

import numpy as np
import pytest
from support.node_tests import node_tests, plain

import planish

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


@pytest.mark.parametrize("case", list(cases()))
def test_node(case):
    prepared = planish.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        got = prepared.run(plain(list(inputs)))
        assert_matches(list(got), plain(list(outputs)), case.rtol, case.atol)

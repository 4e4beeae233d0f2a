"""Calls that a framework made, as its make_data.py recorded them."""

from collections import defaultdict

import numpy as np


def read_calls(path):
    """Return, for each case, the feeds and the results of each call."""
    cases = defaultdict(lambda: defaultdict(lambda: {"in": {}, "out": {}}))
    with np.load(path) as arrays:
        for key, array in arrays.items():
            case, call, side, name = key.split("|")
            cases[case][call][side][name] = array
    return {case: [(c["in"], c["out"]) for c in calls.values()] for case, calls in cases.items()}


def assert_repeats(program, calls):
    for feeds, expected in calls:
        results = program.run(feeds)
        assert list(results) == list(expected)
        for name, want in expected.items():
            got = results[name]
            assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
            tolerance = 1e-3 if want.dtype == np.float16 else 2e-5 * (want.dtype.kind == "f")
            got, want = got.astype(float), want.astype(float)
            np.testing.assert_allclose(got, want, tolerance, tolerance / 4, err_msg=name)

"""Seeded random arrays, and the comparison of results."""

import numpy as np


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def as_array(data):
    """Python's floats become float32, and its ints int64."""
    array = np.asarray(data)
    plain = not isinstance(data, np.ndarray | np.generic)
    return array.astype(np.float32) if plain and array.dtype == np.float64 else array


def assert_same(got, wanted, tolerance=1e-5, atol=None):
    """Compare arrays, sequences of them, dicts or None. Types and shapes must be equal.

    Floats may differ by `tolerance`, both relative and absolute. `atol` replaces the absolute
    part, and holds for integers too.
    """
    if got is None or wanted is None:
        assert got is wanted
    elif isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        np.testing.assert_allclose(
            [*map(got.get, wanted)], [*wanted.values()], tolerance, tolerance
        )
    elif isinstance(got, np.ndarray | np.generic):
        _assert_same_array(got, as_array(wanted), tolerance, atol)
    else:
        assert not isinstance(wanted, np.ndarray)
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair, tolerance, atol)


def _assert_same_array(got, wanted, tolerance, atol):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind not in "biuOSU":
        atol = tolerance if atol is None else atol
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, atol)
    elif atol is not None and atol >= 1:
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, atol)
    else:
        np.testing.assert_array_equal(got, wanted)

"""The values of each type on which arithmetic and comparisons tend to go wrong."""

import ml_dtypes
import numpy as np

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = np.array([0, 1, 2, 7, 8, 31, 33, 64, -1, -7]).astype(dtype)
        return np.concatenate([small, np.array([limits.min + 1, limits.max], dtype)])
    tiny, huge = ml_dtypes.finfo(dtype).smallest_subnormal, ml_dtypes.finfo(dtype).max
    values = [0.0, -0.0, 0.3, 0.5, 1, -1, 1.5, -2.5, 3, 77, 300.7, -1e4, np.inf, -np.inf, np.nan]
    return np.array([*values, tiny, -tiny, huge, -huge], dtype)

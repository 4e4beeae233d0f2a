"""Converts a value to the type of its input.

Doubles are rounded to a narrower float, as they are mostly just NumPy's default. Any other
conversion must leave every element as it was.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from planish.data.values import describe_port, widened
from planish.errors import InputError
from planish.executable.signature import Port
from planish.ir.dtypes import Array, DType
from planish.jit.feeds import check_shapes


def converted(value: Any, port: Port) -> Any:
    if isinstance(value, list):
        return [converted(item, port) for item in value]
    if not isinstance(value, np.ndarray) or port.dtype is None:
        return value
    if not port.containers:
        check_shapes({port.name: value}, [port])
    if value.dtype == port.dtype:
        return value
    fault = f"input {port.name!r} has dtype {value.dtype}, expected {describe_port(port)}"
    if port.dtype.kind == "O" and value.dtype.kind in "US":
        is_bytes = value.dtype.kind == "S"
        text = np.char.decode(value, "utf-8", "surrogateescape") if is_bytes else value
        return text.astype(object)
    if _is_anonymous(value.dtype) and port.dtype.type.__module__ != "numpy":
        if value.itemsize != port.dtype.itemsize:
            raise InputError(fault)
        return value.view(port.dtype)
    if port.dtype.kind == "O" or widened(value).dtype.kind not in "biuf":
        raise InputError(fault)
    with np.errstate(all="ignore"):
        result = widened(value).astype(port.dtype)
        old, new = widened(value), widened(result)
        dtype = DType.of(port.dtype)
        if value.dtype.type is np.float64 and dtype.is_float and dtype.bits >= 16:
            changed = np.argwhere(np.isfinite(old) != np.isfinite(new))
        else:
            changed = np.argwhere(_differ(old, new))
    if len(changed):
        at = tuple(changed[0].tolist())
        raise InputError(
            f"{fault}, and converting it would change {len(changed)} of its {value.size} values: "
            f"{value[at].item()!r} at {list(at)} would become {result[at].item()!r}"
        )
    return result


def _is_anonymous(dtype: np.dtype[Any]) -> bool:
    """`np.save` stores bfloat16 and its kin as plain bytes."""
    return dtype.type is np.void and dtype.names is None


def _differ(old: Array, new: Array) -> Array:
    """A comparison may round large integers, and a round trip may wrap twice: try both."""
    same = (old == new) & (old == new.astype(old.dtype))
    differing: Array = ~(same | ((old != old) & (new != new)))
    return differing

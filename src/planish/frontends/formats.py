"""Tells which framework wrote a file."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

SAVED_MODEL = "saved_model.pb"

_GRAPH_DEF_STARTS = (b"\x0a", b"\x12", b"\x22")
"""Its nodes, its functions or its versions. An ONNX model starts with a number instead."""


def framework_of(model: str | os.PathLike[str]) -> str | None:
    """Return "tensorflow", "mxnet" or "torch" for a path to a model of theirs."""
    path = Path(os.fsdecode(model))
    if path.suffix == ".pt2":
        return "torch"
    if path.name.endswith("-symbol.json") or path.suffix == ".params":
        return "mxnet"
    if path.name == SAVED_MODEL or path.suffix == ".pbtxt":
        return "tensorflow"
    with contextlib.suppress(OSError, ValueError):
        if (path / SAVED_MODEL).exists():
            return "tensorflow"
        if path.suffix == ".pb" and path.is_file():
            with path.open("rb") as file:
                return "tensorflow" if file.read(1) in _GRAPH_DEF_STARTS else None
    return None

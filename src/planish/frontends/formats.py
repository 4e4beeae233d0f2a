"""Tells which framework wrote a file, and finds the front end that reads it."""

from __future__ import annotations

import contextlib
import importlib
import os
from pathlib import Path
from types import ModuleType

from planish.extras import needing

FRONT_ENDS = ("onnx", "tensorflow", "mxnet", "torch")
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


def reader_of(front_end: str, user: str) -> ModuleType:
    """Return the module that makes sources of a front end's models. Only PyTorch's has an extra."""
    with needing("torch", user) if front_end == "torch" else contextlib.nullcontext():
        return importlib.import_module(f"planish.frontends.{front_end}.source")

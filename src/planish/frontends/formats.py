"""Detects a model file's format, and finds the front end that reads it."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from pathlib import Path
from types import ModuleType

from planish.errors import ModelError
from planish.executable.saved.archive import MAGIC, is_archive
from planish.extras import needing
from planish.system.disk import first_bytes

FRONT_ENDS = ("onnx", "tensorflow", "mxnet", "torch")
SAVED_MODEL = "saved_model.pb"
SAVED_MODEL_START = b"\x08\x01"
"""Its schema's version. An ONNX model has its IR version here, which is later."""

_BY_CONTENT = {
    rb"\x08[\x02-\x7f]": "onnx",
    rb"\x12\x01\0{6}": "mxnet",
    rb'(?s)(\xef\xbb\xbf)?\s*\{.*"(nodes|arg_nodes|heads)"': "mxnet",
    SAVED_MODEL_START + rb"\x12|\x0a": "tensorflow",
}
_BY_NAME = {
    r"\.onnx": "onnx",
    r"\.pt2": "torch",
    r"-symbol\.json|\.params": "mxnet",
    r"saved_model\.pb|\.pbtxt": "tensorflow",
}
_RARE_GRAPH_DEF_STARTS = (b"\x12", b"\x22")
"""Its functions or its versions, before its nodes. ONNX has fields of these numbers too."""


def framework_of(model: str | os.PathLike[str]) -> str | None:
    """Return "tensorflow", "mxnet", "torch", "saved" for a saved program, or None for ONNX.

    The content decides, and the name only if the content does not. But opening a saved program or
    a PyTorch archive can run code, so those are never taken from under another format's name.
    """
    path = Path(os.fsdecode(model))
    if os.path.isdir(path):
        return "tensorflow" if saved_model_in(path) else None
    head, name = first_bytes(path), path.name.lower()
    named = next((kind for end, kind in _BY_NAME.items() if re.search(f"({end})$", name)), None)
    if is_archive(path) or head.startswith(MAGIC):
        if named:
            raise ModelError(
                f"{str(path)!r} is a saved planish program under another format's name; if you "
                "trust its native code, rename it to end in .planish"
            )
        return "saved"
    if head.startswith(b"PK\x03\x04"):
        if not name.endswith((".pt2", ".pt", ".pth")):
            raise ModelError(
                f"{str(path)!r} is a zip archive; if torch.export.save wrote it, and you trust the "
                "pickles in it, rename it to end in .pt2"
            )
        return "torch"
    if name.endswith(".pb") and head.startswith(_RARE_GRAPH_DEF_STARTS):
        return "tensorflow"
    if named == "onnx" and head.startswith(SAVED_MODEL_START):
        return None
    found = next((kind for start, kind in _BY_CONTENT.items() if re.match(start, head)), named)
    return None if found == "onnx" else found


def saved_model_in(folder: Path) -> Path | None:
    return next((path for path in folder.glob("*") if path.name.lower() == SAVED_MODEL), None)


def reader_of(front_end: str, user: str) -> ModuleType:
    """Return the module that makes sources of a front end's models. Only PyTorch's has an extra."""
    with needing("torch", user) if front_end == "torch" else contextlib.nullcontext():
        return importlib.import_module(f"planish.frontends.{front_end}.source")

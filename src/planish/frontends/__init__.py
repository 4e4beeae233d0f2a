"""Front ends (private): read a format, decode its attributes, call builders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from planish.errors import InputError
from planish.frontends.saved import SavedSource
from planish.ir.signature import Source
from planish.saved.archive import Archive, is_archive


def read(
    model: object, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None
) -> Source:
    """Read a model with the front end for its format, which is imported only now."""
    if is_archive(model):
        if shapes or outputs is not None:
            raise InputError("the shapes and outputs of a saved program cannot be changed")
        return SavedSource(Archive(model))
    from planish.frontends.onnx.source import OnnxSource

    return OnnxSource(model, shapes or {}, outputs)

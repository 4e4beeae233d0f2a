"""Front ends (private): read a format, decode its attributes, call builders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from planish.ir.signature import Source


def read(
    model: object, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None
) -> Source:
    """Read a model with the front end for its format, which is imported only now."""
    from planish.frontends.onnx.source import OnnxSource

    return OnnxSource(model, shapes or {}, outputs)

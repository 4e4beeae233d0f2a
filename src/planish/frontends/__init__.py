"""Front ends (private): read a format, decode its attributes, call builders."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from planish.errors import InputError
from planish.executable.saved.archive import Archive
from planish.executable.signature import Source, listed_names
from planish.frontends.formats import framework_of, reader_of
from planish.frontends.saved import SavedSource


def read(
    model: object, shapes: Mapping[str, Sequence[int]] | None, outputs: Sequence[str] | None
) -> Source:
    """Read a model with the front end for its format, which is imported only now."""
    outputs = checked_options(shapes, outputs)
    if isinstance(model, str | os.PathLike) and (framework := framework_of(model)):
        if framework == "saved":
            if shapes or outputs is not None:
                raise InputError("the shapes and outputs of a saved program cannot be changed")
            return SavedSource(Archive(model))
        reader = reader_of(framework, f"reading {os.fsdecode(model)!r}")
        source: Source = reader.read(Path(os.fsdecode(model)).absolute(), shapes or {}, outputs)
        return source
    if any(kind.__module__.startswith("torch.") for kind in type(model).__mro__):
        from planish.frontends.torch.exported import Exported
        from planish.frontends.torch.source import ExportedSource

        return ExportedSource(Exported.of(model, outputs), shapes or {})
    from planish.frontends.onnx.source import OnnxSource

    return OnnxSource(model, shapes or {}, outputs)


def checked_options(shapes: object, outputs: object) -> list[str] | None:
    """Return `outputs` as a list."""
    names = None if outputs is None else listed_names(outputs, "outputs")
    if names == []:
        raise InputError("outputs must be a list of names, not an empty one")
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"shapes must be a dict of shapes by input, not {shapes!r}")
    return names

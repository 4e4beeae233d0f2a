"""Keeps a command from writing over a file that it reads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from planish.errors import InputError, PlanishError
from planish.frontends import read
from planish.frontends.formats import framework_of


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Files are the same by any name or link. `inputs` is not looked at if all outputs are new."""
    existing = list(filter(os.path.isfile, outputs))
    for path in filter(os.path.isfile, inputs if existing else ()):
        for output in existing:
            if output.samefile(path):
                raise InputError(
                    f"writing {str(output)!r} would overwrite the input {str(path)!r}; "
                    "name another output"
                )


def files_of_model(model: str) -> Iterator[Path]:
    """Yield its own file and those of its weights, which only reading it can tell."""
    yield Path(model)
    if framework_of(model) in ("saved", "torch"):
        return
    from planish.frontends.source import FileSource  # A saved program does without builders.

    # A model that cannot be read stops the command before anything is written.
    with contextlib.suppress(PlanishError):
        source = read(model, None, None)
        assert isinstance(source, FileSource)
        yield from source.paths

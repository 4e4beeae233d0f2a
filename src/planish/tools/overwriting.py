"""Keeps a command from writing over a file that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from planish.errors import InputError


def refuse_overwriting(written: Iterable[Path], read: Iterable[Path]) -> None:
    """Files are the same by any name or link."""
    existing = list(filter(os.path.isfile, written))
    for path in filter(os.path.isfile, read):
        for output in existing:
            if output.samefile(path):
                raise InputError(
                    f"writing {str(output)!r} would overwrite the input {str(path)!r}; "
                    "name another output"
                )

"""Runs an Executable without Python: its driver in LLVM IR, and the C library around that."""

import re
from pathlib import Path

_LIBRARY = re.compile(r"(?:lib)?(.*)\.(a|dll|dylib|lib|so)(?:\.\d+)*", re.IGNORECASE | re.DOTALL)


def library_name(path: Path) -> tuple[str, str] | None:
    """If a path asks for a C library, as libNAME.so.1 does, return NAME and a kind such as "so"."""
    found = _LIBRARY.fullmatch(path.name)
    return found and (found[1], found[2].lower())

"""Finds a Python to run helper processes with."""

import os
import sys
from pathlib import Path


def python_executable() -> str | None:
    """Where Python is embedded or frozen, `sys.executable` is the application: never run that."""
    if getattr(sys, "frozen", False):
        return None
    installed = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    for path in (Path(sys.executable or os.curdir), installed):
        if path.name.lower().startswith("python") and os.access(path, os.X_OK):
            return str(path)
    return None

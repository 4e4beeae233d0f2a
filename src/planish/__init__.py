"""planish, an inference compiler.

The names in `__all__` are the public interface. Every submodule is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from planish.errors import PlanishError

if TYPE_CHECKING:
    from planish.compiler import compile
    from planish.runtime.program import Program

__all__ = ["PlanishError", "Program", "compile"]

# Imported on first use, so that `import planish` loads no framework.
_HOMES = {"Program": "planish.runtime.program", "compile": "planish.compiler"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'planish' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

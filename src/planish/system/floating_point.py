"""Runs Python code in IEEE 754's default mode, whatever a library has set for the thread."""

import sys
from contextlib import AbstractContextManager, nullcontext

from planish.system.host import host


def default_floating_point() -> AbstractContextManager[None]:
    """Under flush-to-zero, a subnormal constant would be folded into the program as zero."""
    return nullcontext() if sys.float_info.min / 2 > 0 else host.default_environment()

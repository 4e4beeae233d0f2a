"""Runs Python code in IEEE 754's default mode, whatever a library has set for the thread."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENVIRONMENT_BYTES = 64
"""More than any system's fenv_t."""
_FE_DFL_ENV = ctypes.c_void_p(-1)


@contextmanager
def default_floating_point() -> Iterator[None]:
    """Under flush-to-zero, a subnormal constant would be folded into the program as zero."""
    if sys.float_info.min / 2 > 0:
        yield
        return
    libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(saved)
    libm.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        libm.fesetenv(saved)

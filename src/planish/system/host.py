"""The module for this operating system: `posix` or `windows`, which offer the same names."""

import sys

if sys.platform == "win32":
    from planish.system import windows as host
else:
    from planish.system import posix as host

__all__ = ["host"]

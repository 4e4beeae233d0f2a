"""Runs an Executable without Python: its driver in LLVM IR, and the C library around that."""

LIBRARY_SUFFIXES = ".so", ".a", ".dll", ".dylib"
"""Those that ask for a C library. The last cannot be written."""

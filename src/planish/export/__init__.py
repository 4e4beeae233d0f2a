"""Runs an Executable without Python: its driver in LLVM IR, and the C library around that."""

LIBRARY_SUFFIXES = ".so", ".a"

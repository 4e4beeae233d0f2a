"""Generates LLVM IR for the schedules, and compiles it to object code."""

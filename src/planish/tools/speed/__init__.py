"""Benchmarks engines, and detects regressions."""

"""Writes Triton: the vocabulary that schedules are written in."""

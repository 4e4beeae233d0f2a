"""Runs a program on more data than one call takes (private)."""

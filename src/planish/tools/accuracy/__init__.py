"""Compares planish's results with another engine's, and locates a mismatch."""

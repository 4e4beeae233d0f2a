"""Reads the inputs of one call from files, or makes them up."""

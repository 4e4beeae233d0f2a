"""Runs an Executable. It imports no pass and no back end."""

"""Generates Triton source for the schedules."""

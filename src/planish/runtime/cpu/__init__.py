"""Runs object code on the CPU's threads."""

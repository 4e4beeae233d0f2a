"""Reads inputs from files, tables and datasets, and writes results."""

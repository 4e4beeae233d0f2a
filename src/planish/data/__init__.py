"""Inputs and results as users have them: files, tables and datasets."""

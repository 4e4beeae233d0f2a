"""Runs a model in planish or in another engine, each in a process of its own."""

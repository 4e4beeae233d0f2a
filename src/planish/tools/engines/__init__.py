"""Engines that can run a model, each in a process of its own."""

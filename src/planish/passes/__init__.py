"""Passes (private): graph in, graph out. `pipeline.py` lists them in order."""

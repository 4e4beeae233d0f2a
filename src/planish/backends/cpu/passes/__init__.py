"""The CPU's own passes: graph in, graph out. `pipeline.py` lists them in order."""

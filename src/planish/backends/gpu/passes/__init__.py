"""The passes that only a GPU needs. `pipeline.py` lists them in order."""

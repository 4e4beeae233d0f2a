"""The passes that all devices share (private). Each device's `pipeline.py` lists them in order."""

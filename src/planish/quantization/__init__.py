"""Rewrites an ONNX model in low precision (private). `pipeline.py` has the steps in order."""

"""The ONNX front end (private)."""

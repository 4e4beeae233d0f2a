"""The part of ONNX Runtime's Python interface that runs a model (private)."""

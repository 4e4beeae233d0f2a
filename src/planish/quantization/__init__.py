"""Quantisation (private): `ir/` for any model as it compiles, and `onnx/` to write ONNX files."""

"""`planish.quantize`: rewrites an ONNX model in low precision, as standard ONNX."""

"""planish as a plug-in execution provider of ONNX Runtime."""

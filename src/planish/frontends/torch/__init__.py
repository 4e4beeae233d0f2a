"""Reads PyTorch's graphs of functional ATen operators."""

"""Builders of quantisation, and of operators on quantised tensors."""

"""Builders of tensor algebra: views, elementwise maths, reductions, matmuls and control flow."""

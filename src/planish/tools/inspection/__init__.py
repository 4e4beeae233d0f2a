"""Shows a model's operators, its kernels and its profile."""

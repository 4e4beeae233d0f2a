"""The GPU back end, which generates Triton kernels and compiles them."""

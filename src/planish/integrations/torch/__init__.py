"""planish inside PyTorch: the back end of `torch.compile`, and what is built on it."""

"""What a model is, what becomes of it, and where its time goes."""

"""A model's inputs, as the commands get them."""

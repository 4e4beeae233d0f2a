"""A model's inputs, as the commands get them: read from files, or made up."""

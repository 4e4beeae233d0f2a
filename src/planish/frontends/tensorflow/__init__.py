"""Reads frozen graphs and SavedModels, without TensorFlow."""

"""Imports graphs whose nodes refer to each other by name, as TensorFlow's and MXNet's do."""

"""Graphs whose nodes name the nodes that they read, as TensorFlow's and MXNet's do."""

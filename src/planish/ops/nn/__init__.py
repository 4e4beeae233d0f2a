"""Builders of neural network layers."""

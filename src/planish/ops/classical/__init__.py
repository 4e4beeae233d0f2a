"""Builders of classical machine learning: linear models, trees and lookup tables."""

"""Measures a step without training."""

"""Measures a step without training: `profile` and `simulate`."""

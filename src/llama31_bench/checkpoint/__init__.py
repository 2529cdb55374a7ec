"""Weights and checkpoints: reading, saving, finding and converting."""

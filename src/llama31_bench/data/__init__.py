"""Preparing token files, and reading them as batches."""

"""Starts the ranks of a command, and runs a set of experiments. Only the ranks themselves import torch."""

"""The older place of `rules.gpus`."""

from llama31_bench.rules.gpus import GIB, GPUS, Gpu

__all__ = ["GIB", "GPUS", "Gpu"]

"""What a device could do."""

import time
from typing import NamedTuple

import torch

from llama31_bench.config.run import Run
from llama31_bench.model.matmuls import Matmuls, dtype_of
from llama31_bench.rules.gpus import GPUS, model_of


class Peak(NamedTuple):
    flops: float
    source: str


def peak_of(run: Run, device: torch.device) -> Peak:
    """The data sheet's for a known GPU. Any other device is timed on one large matrix product."""
    if device.type == "cuda" and (model := model_of(torch.cuda.get_device_name(device))):
        return Peak(GPUS[model].peak_flops(run.precision), f"{model.upper()} SXM data sheet, dense {run.precision}")
    size, dtype = 8192 if device.type == "cuda" else 768, dtype_of(run)
    matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(6):
        began = time.perf_counter()
        Matmuls().output(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return Peak(2 * size**3 / min(seconds), f"measured on one {str(dtype).removeprefix('torch.')} matrix product")

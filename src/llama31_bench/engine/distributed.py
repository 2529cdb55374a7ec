"""Connects the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from llama31_bench.engine.cpu import megatron_on_cpu
from llama31_bench.engine.placement import Placement
from llama31_bench.errors import BadInput


@contextmanager
def connected(device_type: str, placement: Placement) -> Iterator[torch.device]:
    device = _device(device_type, placement)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.HashStore(),
        rank=placement.rank,
        world_size=placement.ranks,
    )
    try:
        with megatron_on_cpu() if device.type == "cpu" else nullcontext():
            yield device
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _device(device_type: str, placement: Placement) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise BadInput("device: this run is meant for GPUs, and torch sees none here; set device=cpu for a trial")
    torch.cuda.set_device(placement.local_rank)
    return torch.device("cuda", placement.local_rank)

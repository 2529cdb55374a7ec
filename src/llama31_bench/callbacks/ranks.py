"""Lets the ranks decide together. Every rank must make the same calls."""

import os

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer


def is_rank_zero() -> bool:
    return global_rank() == 0


def global_rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_PROCID") or 0)


def on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """Over all ranks. A strategy's `reduce` may span fewer, or average."""
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32, device=trainer.strategy.root_device)
    dist.all_reduce(votes, dist.ReduceOp.MAX)
    return [bool(vote) for vote in votes.tolist()]


def barrier(trainer: Trainer) -> None:
    """Returns once every rank's device has caught up, too."""
    on_any_rank(trainer, False)

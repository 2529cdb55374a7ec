"""Agrees on the checkpoint or the weights that a job starts from.

Rank 0 alone lists their files, and tells the others. Thousands of ranks doing so would flood a shared file system.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from llama31_bench.checkpoint.initial import open_weights
from llama31_bench.checkpoint.nemo import NemoWeights
from llama31_bench.checkpoint.weights import RandomWeights, Weights
from llama31_bench.config.hub import is_hub_name
from llama31_bench.config.run import Run
from llama31_bench.engine.distributed import from_all_ranks, on_rank_zero
from llama31_bench.engine.preflight import open_run
from llama31_bench.errors import BadInput, ReportedByRankZero
from llama31_bench.run_folder.checkpoints import find_damage, read_manifest
from llama31_bench.run_folder.resume import Start


def find_start(run: Run, held: ExitStack) -> Start:
    """At the newest whole checkpoint, if any. The ranks divide the reading that it takes to check one."""
    start = on_rank_zero(partial(open_run, run, held))
    for checkpoint in start.candidates:
        manifest = on_rank_zero(partial(read_manifest, checkpoint))
        findings = from_all_ranks(find_damage(checkpoint, manifest, dist.get_rank(), dist.get_world_size()))
        if manifest and not any(findings):
            return replace(start, checkpoint=checkpoint, step=manifest.step, eval_losses=manifest.eval_losses)
        start.damaged[checkpoint] = next(filter(None, findings))
    if start.damaged and dist.get_rank() > 0:
        raise ReportedByRankZero
    if start.damaged:
        reports = [f"{checkpoint} is damaged: {damage}" for checkpoint, damage in start.damaged.items()]
        raise BadInput(*reports, f"No whole checkpoint is left. To start afresh, move {checkpoint.parent} away.")
    return start


def starting_weights(start: Start, device: torch.device) -> Weights:
    """No tensor is read yet."""
    run = start.run
    if start.checkpoint:
        return on_rank_zero(partial(NemoWeights, start.checkpoint, run.shape))
    if not run.initial_weights:
        return RandomWeights(run.shape, run.seed or 0, device)
    opened = partial(open_weights, run.initial_weights, "checkpoint.initial", run.shape)
    weights = on_rank_zero(opened)
    return opened() if is_hub_name(run.initial_weights) and run.layout.nodes > 1 else weights  # a cache on each node

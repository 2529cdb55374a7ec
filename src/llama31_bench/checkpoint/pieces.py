"""A rank's share of the training state, as rectangles of whole tensors, so that any layout can read it back.

The distributed optimizer gives each rank a flat range of each parameter, which is at most three rectangles.
Megatron's layout-free format would instead gather a whole model-parallel shard's state on every rank.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from llama31_bench.checkpoint.nemo import empty_extra_states, weight_piece
from llama31_bench.checkpoint.shards import Shard, local_shards
from llama31_bench.checkpoint.torch_dist import Piece, Reader
from llama31_bench.checkpoint.weights import Region, overlap, shifted, tensor_sizes
from llama31_bench.rules.shapes import ModelShape


class _State(NamedTuple):
    key: str
    shard: Shard
    region: Region
    view: torch.Tensor


def snapshot(shape: ModelShape, chunks: list[GPTModel], optimizer: Any) -> list[Piece]:
    """Copies on the host, which training can then run ahead of. The parameters must have been gathered."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    sizes, shards = tensor_sizes(shape), [shard for shard in local_shards(chunks) if not shard.is_copy]
    pieces = [
        weight_piece(shape, shard.name, sizes[shard.name], shard.region, shard.data.to("cpu", copy=True))
        for shard in shards[group.rank() :: group.size()]
    ]
    for key, shard, region, view in _optimizer_states(shards, optimizer):
        pieces.append(Piece(key, view.to("cpu", copy=True), tuple(span.start for span in region), sizes[shard.name]))
    return pieces + (list(empty_extra_states(shape)) if torch.distributed.get_rank() == 0 else [])


def restore_optimizer(reader: Reader, chunks: list[GPTModel], optimizer: Any) -> None:
    """In place, which also avoids the `step` tensor that Megatron's loader would share among all parameters."""
    for key, _, region, view in _optimizer_states(local_shards(chunks), optimizer):
        view.copy_(reader.read(key, region))


def rectangles(span: slice, width: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns that a flat `span` of a matrix covers: the end of a row, whole rows, the start of a row."""
    position = span.start
    while position < span.stop:
        row, column = divmod(position, width)
        rows = max((span.stop - position) // width, 1) if column == 0 else 1
        columns = min(width - column, span.stop - position)
        yield slice(row, row + rows), slice(column, column + columns)
        position += rows * columns


def _optimizer_states(shards: list[Shard], optimizer: Any) -> Iterator[_State]:
    """`optimizer` is Megatron's `DistributedOptimizer`."""
    for shard in shards:
        if shard.parameter not in optimizer.model_param_group_index_map:
            continue
        owned = optimizer._get_model_param_range_map(shard.parameter)["param"]
        tensors = optimizer._get_main_param_and_optimizer_states(shard.parameter)
        kinds = ["exp_avg", "exp_avg_sq", *([] if shard.parameter.dtype == torch.float32 else ["param"])]
        width = shard.parameter[0].numel()
        first = shard.rows.start * width
        span = overlap(slice(owned.start, owned.end), slice(first, shard.rows.stop * width))
        for rows, columns in rectangles(shifted(span, -first), width) if span else ():
            region = tuple(
                shifted(part, within.start) for part, within in zip((rows, columns), shard.region, strict=False)
            )
            size = [part.stop - part.start for part in region]
            start = first + rows.start * width + columns.start - owned.start
            layer = "" if shard.name.layer is None else f".{shard.name.layer}"
            for kind in kinds:
                view = tensors[kind].detach()[start : start + math.prod(size)].view(size)
                yield _State(f"optimizer.state.{kind}.{shard.name.key}{layer}", shard, region, view)

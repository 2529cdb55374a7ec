"""A step's forward and backward passes, with their collectives, as one CUDA graph."""

from collections.abc import Callable

from megatron.core.distributed import DistributedDataParallel
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from torch import Tensor

from llama31_bench.compat.megatron import forget_graphs, gather_weights_again, weight_tensors
from llama31_bench.data.batches import Batch


class CapturedPasses:
    """The first call captures `passes`. Like all others it must follow an optimizer step, so as to gather weights.

    The graph reads `batch`'s memory. Megatron's own loader would fill that from a second stream, which does not wait
    for the replay before.
    """

    def __init__(self, passes: Callable[[Batch], Tensor], batch: Batch, chunks: list[DistributedDataParallel]) -> None:
        forget_graphs()
        self._batch, self._chunks = batch, chunks
        # An evaluation would free the transposes of FP8 weights, to which the graph writes.
        self._kept = [tensor.untyped_storage() for chunk in chunks for tensor in weight_tensors(chunk)]
        self._graph = FullCudaGraphWrapper(lambda **_: passes(batch), cuda_graph_warmup_steps=0)

    def __call__(self, batch: Batch) -> Tensor:
        for fixed, given in zip(self._batch, batch, strict=True):
            fixed.copy_(given)
        total: Tensor = self._graph(
            model=None, data_iterator=None, num_microbatches=0, seq_length=0, forward_only=False
        )
        for ddp_chunk in self._chunks:
            gather_weights_again(ddp_chunk)
        return total

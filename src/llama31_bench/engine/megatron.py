"""One rank's model, gradient buffers and optimizer, and the passes over a batch. Knows nothing of Lightning."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from llama31_bench.checkpoint.shards import load_weights
from llama31_bench.checkpoint.weights import Weights
from llama31_bench.config.run import Run
from llama31_bench.data.batches import Batch, RandomSequences, make_batch
from llama31_bench.data.module import local_data_shard, to_device
from llama31_bench.engine.distributed import collective_timeout
from llama31_bench.engine.optimizer import ScheduledAdamW
from llama31_bench.engine.state import TrainingState
from llama31_bench.model.llama import build_chunks, transformer_config


def start_model_parallelism(run: Run) -> None:
    layout = run.layout
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        layout.virtual_pipeline if layout.interleaved else None,
        context_parallel_size=layout.context,
        distributed_timeout_minutes=int(collective_timeout(run).total_seconds() // 60),
        create_gloo_process_groups=False,  # only Megatron's gathering of optimizer state would use them
    )
    model_parallel_cuda_manual_seed(run.seed or 0)


class MegatronLlama:
    def __init__(self, run: Run, weights: Weights, device: torch.device) -> None:
        self.run, self.device = run, device
        config = transformer_config(run)
        self.chunks = build_chunks(run, config)
        load_weights(self.chunks, weights)
        self.ddp_chunks = _wrap_for_data_parallelism(run, config, self.chunks)
        self.optimizer = ScheduledAdamW(run, self.ddp_chunks)
        self.state = TrainingState(run, self.chunks, self.ddp_chunks, self.optimizer.megatron)

    def forward_backward(self, batch: Batch) -> torch.Tensor:
        """Leaves the reduced gradients for the optimizer. Returns the global batch's mean loss, on every rank."""
        self.state.zero_gradients()
        # What `_loss` and the schedule make of each token's loss. The loss needs it ahead of the backward pass.
        self.chunks[-1].token_weight = self.run.layout.context / (batch.weights.numel() * self.run.sequence_length)
        return self.sum_over_ranks(self._run_schedule(batch, forward_only=False)) / self.run.global_batch_size

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> torch.Tensor:
        """This rank's part of the sum of the sequences' mean losses."""
        return self._run_schedule(batch, forward_only=True)

    def sum_over_ranks(self, part: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(part)  # only the last stage adds anything, and its tensor-parallel ranks add the same
        return part / self.run.layout.tensor

    def warm_up(self) -> None:
        """Compiles kernels, connects ranks and reaches the run's peak memory, and leaves no other trace."""
        batch = self.synthetic_batch(filling_micro_batches(self.run))
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            for _ in range(2):  # the second step has Adam's moments, and all else that the first leaves behind
                self.forward_backward(batch)
                self.state.zero_gradients()
                self.optimizer.warm_up()
            self.evaluate_aside(batch)

    def synthetic_batch(self, micro_batches: int) -> Batch:
        positions = range(micro_batches * self.run.layout.micro_batch_size)
        return to_device(make_batch(self.run, RandomSequences(self.run), local_data_shard(), [*positions]), self.device)

    def evaluate_aside(self, batch: Batch) -> None:
        """Outside Lightning's loop, which would switch the modes."""
        for chunk in self.chunks:
            chunk.eval()
        self.evaluate(batch)
        for chunk in self.chunks:
            chunk.train()

    def _run_schedule(self, batch: Batch, forward_only: bool) -> torch.Tensor:
        sums = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=[zip(*batch, strict=True) for _ in self.ddp_chunks],
            model=self.ddp_chunks,
            num_microbatches=len(batch.tokens),
            seq_length=self.run.sequence_length,
            micro_batch_size=self.run.layout.micro_batch_size,
            forward_only=forward_only,
        )
        return torch.stack(sums).double().sum() if sums else torch.zeros((), dtype=torch.float64, device=self.device)

    def forward_step(self, micro_batches: Iterator[Any], ddp_chunk: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
        tokens, labels, weights = next(micro_batches)
        return ddp_chunk(tokens, None, None, labels=labels), partial(self._loss, weights)

    def _loss(self, weights: torch.Tensor, token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Divides by the whole sequence's length, since the schedule multiplies by the context-parallel size."""
        total = (token_losses.sum(dim=1) * weights).sum() / self.run.sequence_length
        return total / len(weights), total.detach()


def filling_micro_batches(run: Run) -> int:
    """Enough to fill the pipeline and go once around it. More of them need no more memory."""
    layout = run.layout
    return min(layout.micro_batches, 3 * layout.pipeline if layout.interleaved else layout.pipeline + 1)


def data_parallel_config(run: Run) -> DistributedDataParallelConfig:
    overlap = run.layout.data * run.layout.context > 1
    return DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=run.fp32_gradients,
        fp8_param_gather=run.kernels.fp8_weights,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
        align_param_gather=overlap and run.layout.interleaved,  # the schedule times the gathers, to spare its sends
    )


def _wrap_for_data_parallelism(run: Run, config: Any, chunks: list[Any]) -> list[DistributedDataParallel]:
    settings = data_parallel_config(run)
    ddp_chunks = [
        DistributedDataParallel(config, settings, chunk, disable_bucketing=number > 0)
        for number, chunk in enumerate(chunks)
    ]
    config.finalize_model_grads_func = finalize_model_grads
    if settings.overlap_grad_reduce:
        config.no_sync_func = (
            [ddp_chunk.no_sync for ddp_chunk in ddp_chunks] if len(ddp_chunks) > 1 else ddp_chunks[0].no_sync
        )
    if settings.align_param_gather:
        config.grad_sync_func = [ddp_chunk.start_grad_sync for ddp_chunk in ddp_chunks]
        config.param_sync_func = [ddp_chunk.start_param_sync for ddp_chunk in ddp_chunks]
    return ddp_chunks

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

from llama31_bench.checkpoint.nemo import NemoWeights
from llama31_bench.checkpoint.shards import load_weights
from llama31_bench.checkpoint.torch_dist import Shard
from llama31_bench.checkpoint.weights import Weights
from llama31_bench.compat.gradients import add_norm_gradients_together, lend_placeholder_gradients
from llama31_bench.config.run import Run
from llama31_bench.data.batches import Batch, RandomSequences, make_batch
from llama31_bench.data.module import local_data_shard, to_device
from llama31_bench.engine.cuda_graph import CapturedPasses
from llama31_bench.engine.distributed import collective_timeout
from llama31_bench.engine.fp8_scaling import CurrentScaling, DelayedScaling
from llama31_bench.engine.optimizer import ScheduledAdamW
from llama31_bench.engine.state import TrainingState
from llama31_bench.model.llama import build_chunks, transformer_config
from llama31_bench.run_folder.resume import Start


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
    # Without dropout nothing is drawn. This tracker never swaps the GPU's generator, which a CUDA graph would forbid.
    model_parallel_cuda_manual_seed(run.seed or 0, inference_rng_tracker=True, force_reset_rng=True)


class MegatronLlama:
    def __init__(self, run: Run, weights: Weights, device: torch.device) -> None:
        self.run, self.device = run, device
        config = transformer_config(run)
        self.chunks = build_chunks(run, config)
        load_weights(self.chunks, weights)
        self.ddp_chunks = _wrap_for_data_parallelism(run, config, self.chunks)
        self.optimizer = ScheduledAdamW(run, self.ddp_chunks)
        self.state = TrainingState(run, self.chunks, self.ddp_chunks, self.optimizer.megatron)
        self.scaling = DelayedScaling(self.state) if run.kernels.delayed_scaling else CurrentScaling()
        self._passes: Callable[[Batch], torch.Tensor] = self._with_scales

    def forward_backward(self, batch: Batch) -> None:
        """Leaves the reduced gradients for the optimizer, and this rank's part of the global batch's mean loss."""
        if self.run.precision == "nvfp4":  # it rounds gradients at random, and a resumed run must do the same
            torch.cuda.manual_seed(hash((self.run.seed or 0, self.optimizer.steps_done, dist.get_rank())) % 2**63)
        if not self.scaling.is_calibrated:  # beside a graph's memory there is no room for other passes
            captured = isinstance(self._passes, CapturedPasses)
            self.scaling.calibrate(partial(self._passes, batch if captured else self._beginning(batch)))
            self.scaling.is_calibrated = True
        total = self._passes(batch)
        self.optimizer.loss = total / (self.run.layout.tensor * self.run.global_batch_size)  # TP ranks have the same

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> torch.Tensor:
        """This rank's part of the sum of the sequences' mean losses."""
        if not (self.scaling.is_calibrated or self.scaling.can_evaluate):
            self.scaling.calibrate(partial(self._forward_with_scales, self._beginning(batch)))
        with self.scaling.evaluating():
            return self._run_schedule(batch, forward_only=True)

    def snapshot(self) -> list[Shard]:
        return self.state.snapshot() + self.scaling.snapshot()

    def resume(self, start: Start, weights: Weights) -> None:
        """After warming up. A run that starts afresh resumes at step 0."""
        self.state.resume(start, weights)
        self.optimizer.set_steps_done(start.step)
        self.scaling.restore(weights.reader if start.checkpoint and isinstance(weights, NemoWeights) else None)

    def sum_over_ranks(self, part: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(part)  # only the last stage adds anything, and its tensor-parallel ranks add the same
        return part / self.run.layout.tensor

    def warm_up(self) -> None:
        """Compiles kernels, connects ranks and reaches the run's peak memory, and leaves no other trace."""
        batch = self.synthetic_batch(filling_micro_batches(self.run))
        self.scaling.is_calibrated = True  # `resume` drops these scales
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            for _ in range(2):  # the second step has Adam's moments, and all else that the first leaves behind
                self._step_in_vain(batch)
            if self.run.kernels.cuda_graphs:
                whole = self.synthetic_batch(self.run.layout.micro_batches)
                self._passes = CapturedPasses(self._with_scales, whole, self.ddp_chunks)
                self._step_in_vain(whole)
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

    def _step_in_vain(self, batch: Batch) -> None:
        self.forward_backward(batch)
        self.state.zero_gradients()
        self.optimizer.warm_up()

    def _with_scales(self, batch: Batch) -> torch.Tensor:
        with self.scaling.training():
            return self._train_on(batch)

    def _forward_with_scales(self, batch: Batch) -> None:
        with self.scaling.training():
            self._run_schedule(batch, forward_only=True)

    def _beginning(self, batch: Batch) -> Batch:
        return Batch(*(tensor[: filling_micro_batches(self.run)] for tensor in batch))

    def _train_on(self, batch: Batch) -> torch.Tensor:
        self.state.zero_gradients()
        # What `_loss` and the schedule make of each token's loss. The loss needs it ahead of the backward pass.
        self.chunks[-1].token_weight = self.run.layout.context / (batch.weights.numel() * self.run.sequence_length)
        return self._run_schedule(batch, forward_only=False)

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
        if not sums:
            return torch.zeros((), dtype=torch.float64, device=self.device)
        return torch.stack(sums).double().sum() / self.run.sequence_length

    def forward_step(self, micro_batches: Iterator[Any], ddp_chunk: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
        tokens, labels, weights = next(micro_batches)
        return ddp_chunk(tokens, None, None, labels=labels), partial(self._loss, weights)

    def _loss(self, weights: torch.Tensor, token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Divides by the whole sequence's length, since the schedule multiplies by the context-parallel size."""
        total = token_losses.sum(dim=1).dot(weights)
        return total / (len(weights) * self.run.sequence_length), total.detach()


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
        average_in_collective=overlap,  # which saves a pass over the gradients
        bucket_size=2**27,  # parameters, as NeMo sets it
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
        align_param_gather=overlap and run.layout.interleaved,  # the schedule times the gathers, to spare its sends
    )


def _wrap_for_data_parallelism(run: Run, config: Any, chunks: list[Any]) -> list[DistributedDataParallel]:
    settings = data_parallel_config(run)
    torch.cuda.synchronize()
    # DDP makes autograd's nodes for the weights. If they belong to the default stream, no graph can capture them.
    with torch.cuda.stream(torch.cuda.Stream() if run.kernels.cuda_graphs else None):
        ddp_chunks = [
            DistributedDataParallel(config, settings, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(chunks)
        ]
    torch.cuda.synchronize()
    for ddp_chunk in ddp_chunks:
        add_norm_gradients_together(ddp_chunk)
        if run.kernels.transformer_engine:
            lend_placeholder_gradients(ddp_chunk)
    config.finalize_model_grads_func = finalize_model_grads
    if settings.overlap_grad_reduce:
        config.no_sync_func = (
            [ddp_chunk.no_sync for ddp_chunk in ddp_chunks] if len(ddp_chunks) > 1 else ddp_chunks[0].no_sync
        )
    if settings.align_param_gather:
        config.grad_sync_func = [ddp_chunk.start_grad_sync for ddp_chunk in ddp_chunks]
        config.param_sync_func = [ddp_chunk.start_param_sync for ddp_chunk in ddp_chunks]
    return ddp_chunks

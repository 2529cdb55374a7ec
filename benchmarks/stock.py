"""A stock Megatron-Core `GPTModel` on Transformer Engine, with the settings of NVIDIA's submissions.

In FP8 they are those of H100 in v5.0, and in NVFP4 those of 405B on GB200 in v5.1, without its CUDA graph.
It has none of this project's model, loss or optimizer code. From a run it takes only the shape, the layout and the
precision.
Import it after the emulation is in place.
"""

import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

from llama31_bench.config.run import Run
from llama31_bench.measure.meter import Meter


def supply_kernels() -> None:
    """Those that add to the gradient: Apex's for the output layer, and from 0.21 Triton's for the embedding."""

    def accumulate(inputs: torch.Tensor, grad: torch.Tensor, total: torch.Tensor) -> None:
        total.addmm_(grad.t(), inputs)

    def scatter(tokens: torch.Tensor, grad: torch.Tensor, total: torch.Tensor) -> None:
        total.index_add_(0, tokens.flatten(), grad.flatten(0, -2))

    apex = SimpleNamespace(wgrad_gemm_accum_fp16=accumulate)
    sys.modules["fused_weight_gradient_mlp_cuda"] = layers.fused_weight_gradient_mlp_cuda = apex
    layers._grad_accum_fusion_available = True
    with suppress(ImportError):
        from megatron.core.fusions import fused_embedding_wgrad

        fused_embedding_wgrad.accumulate_embedding_wgrad = scatter


def model_settings(run: Run) -> TransformerConfig:
    shape, layout, pipelined = run.shape, run.layout, run.layout.pipeline > 1
    by_precision = {
        "fp8": {
            "fp8": "e4m3",
            "fp8_recipe": "delayed",
            "fp8_amax_history_len": 1,
            "fp8_amax_compute_algo": "most_recent",
            "fp8_param": True,
            "tp_comm_overlap": layout.tensor > 1,
            "defer_embedding_wgrad_compute": pipelined,
        },
        "nvfp4": {"fp4": "e2m1", "fp4_recipe": "nvfp4"},
    }
    return TransformerConfig(
        **by_precision[run.precision],
        num_layers=shape.layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.ffn_size,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        context_parallel_size=layout.context,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual_pipeline if layout.interleaved else None,
        account_for_embedding_in_pipeline_split=pipelined,
        account_for_loss_in_pipeline_split=pipelined,
        overlap_p2p_comm=layout.interleaved,
        batch_p2p_comm=not layout.interleaved,
        deallocate_pipeline_outputs=True,
        wgrad_deferral_limit=50,
        tp_only_amax_red=True,
        gradient_accumulation_fusion=True,
        cross_entropy_loss_fusion=True,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        finalize_model_grads_func=finalize_model_grads,
    )


class StockLlama:
    def __init__(self, run: Run, meter: Meter) -> None:
        self.run, self.meter, layout = run, meter, run.layout
        supply_kernels()
        config = model_settings(run)
        if config.tp_comm_overlap:
            size = [run.sequence_length * layout.micro_batch_size // layout.context, run.shape.hidden_size]
            rings = {name: {"method": "ring_exchange", "num_splits": 8} for name in ("proj_fprop", "fc2_fprop")}
            modes = [UserBufferQuantizationMode.FP8]
            initialize_ub(size, layout.tensor, quantization_modes=modes, ub_cfgs=rings, bootstrap_backend="nccl")
        reduction = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            check_for_nan_in_grad=True,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            align_param_gather=layout.interleaved,
            average_in_collective=True,
            fp8_param_gather=config.fp8_param,
            bucket_size=2**27,  # NeMo's overlap callback puts this in place of the configured 200
        )
        stages = range(parallel_state.get_pipeline_model_parallel_rank(), layout.stages, layout.pipeline)
        self.chunks = [
            DistributedDataParallel(
                config,
                reduction,
                self._model(config, stage),
                disable_bucketing=stage >= layout.pipeline or layout.interleaved,
            )
            for stage in stages
        ]
        config.no_sync_func = [chunk.no_sync for chunk in self.chunks] if layout.interleaved else self.chunks[0].no_sync
        if layout.interleaved:
            config.grad_sync_func = [chunk.start_grad_sync for chunk in self.chunks]
            config.param_sync_func = [chunk.start_param_sync for chunk in self.chunks]
        adam = OptimizerConfig(
            lr=run.learning_rate.peak,
            bf16=True,
            params_dtype=torch.bfloat16,
            fp8_recipe="delayed" if config.fp8 else None,
            use_distributed_optimizer=True,
            overlap_param_gather=True,
            overlap_param_gather_with_optimizer_step=layout.interleaved and bool(config.fp8),
        )
        self.optimizer = get_megatron_optimizer(adam, self.chunks, use_gloo_process_groups=False)

    def take_steps(self, lengths: list[int]) -> list[Counter[Any]]:
        counts = []
        for micro_batches in lengths:
            self.meter.counts = Counter()
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
            losses = get_forward_backward_func()(
                forward_step_func=self._forward_step,
                data_iterator=[None] * len(self.chunks),
                model=self.chunks,
                num_microbatches=micro_batches,
                seq_length=self.run.sequence_length,
                micro_batch_size=self.run.layout.micro_batch_size,
                forward_only=False,
            )
            if losses:  # as little as a trainer needs to log the loss
                torch.distributed.all_reduce(
                    torch.stack(losses).mean(), group=parallel_state.get_data_parallel_group(True)
                )
            self.optimizer.step()
            counts.append(self.meter.counts)
        return counts

    def _model(self, config: TransformerConfig, stage: int) -> Float16Module:
        layout = self.run.layout
        model = GPTModel(
            config,
            get_gpt_layer_with_transformer_engine_spec(),
            vocab_size=self.run.shape.vocab_size,
            max_sequence_length=self.run.sequence_length,
            pre_process=stage == 0,
            post_process=stage == layout.stages - 1,
            position_embedding_type="rope",
            rotary_base=self.run.shape.rope_base,
            rope_scaling=True,
            vp_stage=stage // layout.pipeline if layout.interleaved else None,
        )
        return Float16Module(config, model)

    def _forward_step(self, _: Any, chunk: DistributedDataParallel) -> tuple[torch.Tensor, Any]:
        """The tokens are on the device already, and there is no loss mask."""
        size = self.run.layout.micro_batch_size, self.run.sequence_length // self.run.layout.context
        tokens = torch.empty(size, dtype=torch.int64, device="meta")
        return chunk(tokens, None, None, labels=tokens), lambda losses: (mean := losses.mean(), mean.detach())

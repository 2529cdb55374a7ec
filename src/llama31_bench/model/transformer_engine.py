"""Megatron's own Transformer Engine kernels, set up as NVIDIA's H100 submissions set them up.

This has never run: it needs that library and a GPU. Each setting was checked against the source of Megatron-Core
0.16.1 and Transformer Engine 2.9.
"""

import os
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

from llama31_bench.config.run import Run

_DEFERRED_MICRO_BATCHES = 50

# NVIDIA's tuning for 8 H100 in FP8 at a micro-batch of 1. Other layouts take the library's defaults.
_H100_FP8_OVERLAP = {
    "qkv_dgrad": {"num_sm": 4, "set_sm_margin": False},
    "qkv_wgrad": {"num_sm": 8, "set_sm_margin": False},
    "fc1_dgrad": {"num_sm": 2, "set_sm_margin": False},
    "fc1_wgrad": {"num_sm": 4, "set_sm_margin": False},
    "fc2_dgrad": {"aggregate": True},
    **{
        name: {
            "method": "ring_exchange",
            "num_sm": 1,
            "cga_size": 1,
            "num_splits": 8,
            "set_sm_margin": False,
            "aggregate": True,
        }
        for name in ("proj_fprop", "fc2_fprop")
    },
}


def settings(run: Run) -> dict[str, Any]:
    """For `TransformerConfig`."""
    kernels, layout = run.kernels, run.layout
    has_apex = tensor_parallel.layers._grad_accum_fusion_available  # the output layer is Megatron's own, and needs it
    chosen: dict[str, Any] = {
        "apply_rope_fusion": True,
        "bias_activation_fusion": True,
        "bias_dropout_fusion": True,
        "cross_entropy_loss_fusion": True,
        "cross_entropy_fusion_impl": "native",
        "gradient_accumulation_fusion": has_apex,
        "tp_comm_overlap": kernels.tensor_overlap,
    }
    if has_apex and layout.pipeline > 1 and not run.shape.tied_embeddings:
        chosen |= {"defer_embedding_wgrad_compute": True, "wgrad_deferral_limit": _DEFERRED_MICRO_BATCHES}
    if run.precision == "fp8":
        # Scales come from the tensor at hand. Delayed scaling keeps a history, which warm-up and resume would disturb.
        chosen |= {"fp8": "hybrid", "fp8_recipe": "tensorwise", "fp8_param": kernels.fp8_weights}
    if kernels.kept:
        parts = {"core_attn": {"attention"}, "mlp": {"gate_up", "down"}}
        again = [part for part, operations in parts.items() if not operations & set(kernels.kept)]
        chosen |= {"recompute_granularity": "selective", "recompute_modules": ["layernorm", *again]}
    if kernels.offload:
        chosen |= {
            "cpu_offloading": True,
            "cpu_offloading_num_layers": run.shape.layers - 1,
            "cpu_offloading_weights": False,
        }
    return chosen


def layer_spec() -> Any:
    return get_gpt_layer_with_transformer_engine_spec()


def prepare(run: Run) -> None:
    """Before any layer is built."""
    layout = run.layout
    if layout.ranks > 1:  # norms leave some multiprocessors to the collectives that overlap with them
        os.environ.setdefault("NVTE_FWD_LAYERNORM_SM_MARGIN", "8")
        os.environ.setdefault("NVTE_BWD_LAYERNORM_SM_MARGIN", "8")
    if run.kernels.tensor_overlap:
        from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

        fp8 = run.precision == "fp8"
        initialize_ub(
            shape=[run.sequence_length * layout.micro_batch_size // layout.context, run.shape.hidden_size],
            tp_size=layout.tensor,
            quantization_modes=[UserBufferQuantizationMode.FP8 if fp8 else UserBufferQuantizationMode.NONE],
            ub_cfgs=_H100_FP8_OVERLAP if fp8 and (layout.tensor, layout.micro_batch_size) == (8, 1) else None,
            bootstrap_backend="nccl",
        )


def save_memory(layer: Any, run: Run) -> None:
    """Whole layers. `settings` covers kept operations and offloading."""
    if run.kernels.recomputes(layer.layer_number - 1) and not run.kernels.kept:
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, hidden_states: torch.Tensor, **kwargs: Any) -> Any:
    """Through the library's own function, which restores the FP8 context."""
    from megatron.core.extensions.transformer_engine import te_checkpoint

    if not torch.is_grad_enabled():
        return forward(hidden_states, **kwargs)
    group, tracker = parallel_state.get_tensor_model_parallel_group(), tensor_parallel.get_cuda_rng_tracker
    return te_checkpoint(lambda hidden: forward(hidden, **kwargs)[0], False, tracker, group, hidden_states), None

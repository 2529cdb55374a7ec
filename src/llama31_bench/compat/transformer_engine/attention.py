"""cuDNN's fused attention, and rotary embeddings. After `csrc/extensions/attention.cpp` and `apply_rope.cpp`."""

from typing import Any

import torch
from torch import Tensor

from llama31_bench.compat.transformer_engine.types import ENUMERATIONS, NotEmulated, check, not_emulated

_LAYOUT = "NVTE_SBHD_SBHD_SBHD"
_CAUSAL = {"NVTE_NO_MASK": False, "NVTE_CAUSAL_MASK": True}


def get_fused_attn_backend(*_: Any) -> Any:
    """cuDNN's kernel for every request: the two functions below refuse what they cannot do."""
    return ENUMERATIONS["NVTE_Fused_Attn_Backend"].NVTE_F16_arbitrary_seqlen


def fused_attn_fwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    is_training: bool,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window_size: tuple[int, int],
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *others: Any,
) -> list[Tensor]:
    """The output, each query's log-sum-exp as [batch, heads, sequence, 1], and the state of dropout's generator."""
    not_emulated("fused_attn_fwd", return_max_logit=others[-1])
    causal = _is_causal(q, dropout, layout, bias_type, mask_type, softmax_type, window_size)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sums = flash(*map(_heads_first, (q, k, v)), 0.0, causal, scale=scale)
    return [_sequence_first(out, q), log_sums.contiguous().unsqueeze(-1), q.new_zeros(2, dtype=torch.int64)]


def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window_size: tuple[int, int],
    deterministic: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    d_o: Tensor,
    fake_dtype: torch.dtype,
    dqkv_dtype: Any,
    aux_ctx_tensors: list[Tensor],
    *_: Any,
) -> list[Tensor | None]:
    """The gradients of the queries, keys and values, and none for a bias or a softmax offset."""
    causal = _is_causal(q, dropout, layout, bias_type, mask_type, softmax_type, window_size)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    tensors = map(_heads_first, (d_o.view(q.shape), q, k, v, o.view(q.shape)))
    grads = flash(*tensors, aux_ctx_tensors[0].squeeze(-1), 0.0, causal, scale=scale)
    return [*(_sequence_first(grad, q) for grad in grads), None, None]


def _is_causal(q: Tensor, dropout: float, layout: Any, bias: Any, mask: Any, softmax: Any, window: Any) -> bool:
    if layout.name != _LAYOUT or mask.name not in _CAUSAL:
        raise NotEmulated(f"fused attention with {layout.name} and {mask.name}")
    not_emulated(
        "fused attention",
        fp8=hasattr(q, "_fp8_dtype"),
        dropout=dropout != 0,
        bias=bias.name != "NVTE_NO_BIAS",
        softmax_offset=softmax.name != "NVTE_VANILLA_SOFTMAX",
        window=window[0] != -1,
    )
    return _CAUSAL[mask.name]


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.float().permute(1, 2, 0, 3)


def _sequence_first(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3).to(like.dtype).contiguous()


def fused_rope_forward(input: Tensor, freqs: Tensor, start_positions: Tensor | None, *options: Any) -> Tensor:
    not_emulated("fused_rope_forward", start_positions=start_positions)
    cos, sin = _cos_and_sin(input, freqs, *options)
    first, second = input.float().chunk(2, dim=-1)
    return (input * cos + torch.cat([-second, first], dim=-1) * sin).to(input.dtype).contiguous()


def fused_rope_backward(output_grads: Tensor, freqs: Tensor, *options: Any) -> Tensor:
    cos, sin = _cos_and_sin(output_grads, freqs, *options)
    first, second = (output_grads * sin).chunk(2, dim=-1)
    return (output_grads * cos + torch.cat([second, -first], dim=-1)).to(output_grads.dtype).contiguous()


def fused_qkv_rope_forward(
    qkv: Tensor, q_freqs: Tensor, k_freqs: Tensor, start_positions: Tensor | None, sizes: list[int], *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Each KV group of `qkv` has its queries, its key and its value, of `sizes`."""
    check(qkv.dim() == 4 and qkv.is_contiguous(), "QKV is not four contiguous dimensions")
    (query, key, value), rest = qkv.split(sizes, dim=-1), (*options[:2], None, *options[2:])
    query = query.reshape(*qkv.shape[:2], -1, sizes[1])
    rotated = (
        fused_rope_forward(heads, at, start_positions, *rest) for heads, at in ((query, q_freqs), (key, k_freqs))
    )
    return next(rotated), next(rotated), value.clone(memory_format=torch.contiguous_format)


def fused_qkv_rope_backward(
    query: Tensor, key: Tensor, value: Tensor, q_freqs: Tensor, k_freqs: Tensor, sizes: list[int], *options: Any
) -> Tensor:
    rest = (*options[:2], None, *options[2:])
    query = fused_rope_backward(query, q_freqs, *rest).view(*key.shape[:3], sizes[0])
    return torch.cat([query, fused_rope_backward(key, k_freqs, *rest), value], dim=-1)


def _cos_and_sin(
    heads: Tensor, freqs: Tensor, format: Any, interleaved: bool, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int
) -> tuple[Tensor, Tensor]:
    not_emulated(
        "fused RoPE",
        another_format=format.name != "NVTE_SBHD",
        interleaved=interleaved,
        cp_size=cp_size > 1,  # Megatron hands over this rank's angles
        part_of_a_head=freqs.size(-1) != heads.size(-1),
    )
    angles = freqs[: len(heads)]
    return angles.cos(), angles.sin()

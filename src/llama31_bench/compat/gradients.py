"""Less work around DDP's gradient buffers than it has switches for.

For Megatron-Core 0.16 to 0.21, and Transformer Engine 2.9 and 2.19.
"""

from typing import Any

import torch
from torch import Tensor


def add_norm_gradients_together(ddp_chunk: Any) -> None:
    """In one launch at the end of a backward pass. DDP's hook, which runs after this one, takes one for each norm.

    A pass that may start a reduction is left to DDP.
    """
    norms = [parameter for parameter in ddp_chunk.parameters() if parameter.ndim == 1]
    totals: list[Tensor] = []
    grads: list[Tensor] = []

    def collect(norm: Any) -> None:
        norm.grad_added_to_main_grad = not ddp_chunk.param_to_bucket_group[norm].is_last_microbatch
        if norm.grad_added_to_main_grad:
            totals.append(norm.main_grad)
            grads.append(norm.grad)
        if len(grads) == len(norms):
            torch._foreach_add_(totals, grads)
            del totals[:], grads[:]

    for norm in norms:
        norm.register_post_accumulate_grad_hook(collect)


def lend_placeholder_gradients(ddp_chunk: Any) -> None:
    """Transformer Engine adds a weight's gradient to `main_grad`, and gives autograd a tensor that nothing touches.

    It would allocate one of each shape.
    """
    from transformer_engine.pytorch.module.base import _dummy_wgrads

    for weight in ddp_chunk.module.decoder.parameters():
        placeholder = weight.main_grad.flatten().view(weight.dtype)[: weight.numel()].view(weight.shape)
        _dummy_wgrads[(*weight.shape, weight.dtype)] = placeholder

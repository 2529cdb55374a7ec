"""Decides which of NVIDIA's libraries Megatron-Core finds. It looks once, when it is imported.

It takes the fused Adam of Transformer Engine or Apex wherever one can be imported, whatever the device. And without
its native part, Transformer Engine fails at import with an error that Megatron does not catch. For Megatron-Core 0.15.3
to 0.16.
"""

import sys
from typing import Any

_HIDDEN: Any = None  # in `sys.modules`, it makes an import fail as that of an absent module does
_APEX = ("apex", "amp_C", "fused_weight_gradient_mlp_cuda")


def hide_gpu_libraries() -> None:
    for name in ("transformer_engine", *_APEX):
        sys.modules.setdefault(name, _HIDDEN)


def emulate_transformer_engine() -> None:
    from llama31_bench.compat.transformer_engine.extension import import_emulated

    import_emulated()
    hide_gpu_libraries()

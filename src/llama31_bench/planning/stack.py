"""The kernels and number formats that a run will have on its cluster."""

from dataclasses import dataclass, replace

from llama31_bench.config.kernels import Kernels
from llama31_bench.config.run import Run


@dataclass(frozen=True)
class Stack:
    kernels: Kernels
    value_bytes: int  # of an activation or a weight outside FP8
    operand_bytes: int  # of a linear layer's input, as saved and as sent
    gradient_bytes: int
    optimizer_bytes: int  # for each parameter

    @property
    def transformer_engine(self) -> bool:
        return self.kernels.library == "transformer_engine"


def planned_stack(run: Run) -> Stack:
    """A login node lacks Transformer Engine, but the job's container has it. So `auto` is taken to find it."""
    given, kernels, fp32 = run.config.kernels, run.kernels, run.precision == "fp32"
    fused = run.device == "cuda" and not fp32 and given.library != "torch"
    fused_fp8 = fused and run.precision == "fp8"
    if fused:
        kernels = replace(
            kernels,
            library="transformer_engine",
            tensor_overlap=given.tensor_overlap and run.layout.tensor > 1,
            fp8_weights=given.fp8_weights and fused_fp8,
        )
    value_bytes = 4 if fp32 else 2
    return Stack(
        kernels=kernels,
        value_bytes=value_bytes,
        operand_bytes=1 if fused_fp8 else value_bytes,
        gradient_bytes=4 if fp32 or run.config.optimizer.grad_dtype == "fp32" else 2,
        optimizer_bytes=8 if fp32 else 12,  # two fp32 moments, and a master copy of weights that are not fp32
    )

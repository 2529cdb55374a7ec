"""The sizes of a run's number formats."""

from dataclasses import dataclass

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
        return self.kernels.transformer_engine


def planned_stack(run: Run) -> Stack:
    fp32 = run.precision == "fp32"
    value_bytes = 4 if fp32 else 2
    return Stack(
        kernels=run.kernels,
        value_bytes=value_bytes,
        operand_bytes=1 if run.precision == "fp8" and run.kernels.transformer_engine else value_bytes,
        gradient_bytes=4 if run.fp32_gradients else 2,
        optimizer_bytes=8 if fp32 else 12,  # two fp32 moments, and a master copy of weights that are not fp32
    )

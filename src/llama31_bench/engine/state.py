"""What either engine trains: Megatron's models, their gradient buffers and the distributed optimizer."""

from dataclasses import dataclass
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel

from llama31_bench.checkpoint import pieces
from llama31_bench.checkpoint.nemo import NemoWeights
from llama31_bench.checkpoint.torch_dist import Piece
from llama31_bench.config.run import Run


@dataclass(frozen=True)
class TrainingState:
    run: Run
    chunks: list[GPTModel]
    replicas: list[DistributedDataParallel]
    optimizer: Any  # Megatron's `DistributedOptimizer`

    def zero_gradients(self) -> None:
        for replica in self.replicas:
            replica.zero_grad_buffer()
        self.optimizer.zero_grad()

    def snapshot(self) -> list[Piece]:
        return pieces.snapshot(self.run.shape, self.chunks, self.optimizer)

    def restore_optimizer(self, stored: NemoWeights) -> None:
        """After warming up, which allocates the optimizer's state."""
        pieces.restore_optimizer(stored.reader, self.chunks, self.optimizer)

    def set_steps_done(self, steps: int) -> None:
        count_steps(self.optimizer.optimizer, steps)


def count_steps(adam: Any, steps: int) -> None:
    """For Adam's bias correction. torch counts for each parameter, and the other implementations for each group."""
    for state in adam.state.values():
        if "step" in state:
            state["step"].fill_(steps)
    for group in adam.param_groups:
        if "step" in group:
            group["step"] = steps

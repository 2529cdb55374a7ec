"""What `train` asks of an engine, and which one a run takes."""

from collections.abc import Callable
from typing import Protocol

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from llama31_bench.checkpoint.torch_dist import Shard
from llama31_bench.checkpoint.weights import Weights
from llama31_bench.config.run import Run
from llama31_bench.data.batches import Sequences
from llama31_bench.engine.default import MegatronEngine
from llama31_bench.run_folder.resume import Start


class Engine(Protocol):
    def fit(self, data: tuple[Sequences, Sequences], callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
        """Builds the model, loads its weights and warms up, all before `on_train_start`. Then trains."""

    def snapshot(self) -> list[Shard]: ...


def engine_class(run: Run) -> Callable[[Start, Weights, torch.device], Engine]:
    """Imports it. NeMo may be absent."""
    if run.config.engine == "nemo":
        from llama31_bench.engine.nemo.engine import NemoEngine

        return NemoEngine
    return MegatronEngine

"""Stops training at a given step."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from llama31_bench.callbacks.bases import Callback
from llama31_bench.compat.lightning import end_after_this_step, set_max_steps


class PreemptiveStop(Callback):
    """Stops after step `stop_on_step`, and after the evaluation if one is due then."""

    def __init__(self, stop_on_step: int) -> None:
        self.stop_on_step = stop_on_step
        self._max_steps: int | None = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step >= self.stop_on_step:
            self._max_steps = trainer.max_steps
            end_after_this_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._max_steps is not None:
            set_max_steps(trainer, self._max_steps)
            self._max_steps = None

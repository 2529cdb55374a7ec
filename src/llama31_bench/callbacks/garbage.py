"""Collects Python's garbage at the same step on all ranks."""

import gc
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class CollectGarbageTogether(Callback):
    """Left alone, some rank of thousands is collecting at any time, and all the others wait for it."""

    def __init__(self, every_steps: int) -> None:
        self._every_steps = every_steps

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gc.collect()
        gc.freeze()  # later collections then skip the model and the imports
        gc.disable()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step % self._every_steps == 0:
            gc.collect()

    def on_fit_end(self, *args: Any) -> None:
        gc.unfreeze()
        gc.enable()

    def on_exception(self, *args: Any) -> None:
        self.on_fit_end()

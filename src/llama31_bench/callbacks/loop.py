"""Where a run stands in Lightning's loop, and when it evaluates."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from llama31_bench.compat.lightning import end_after_this_step as end_after_this_step
from llama31_bench.compat.lightning import evaluate_after_this_batch, evaluate_now
from llama31_bench.compat.lightning import is_accumulating as is_accumulating
from llama31_bench.rules.schedules import EvaluationSchedule


def is_ending(trainer: Trainer) -> bool:
    return trainer.should_stop or trainer.global_step >= trainer.max_steps


def is_logging_step(trainer: Trainer) -> bool:
    interval: int = vars(trainer)["log_every_n_steps"]
    return interval > 0 and trainer.global_step % interval == 0


class FollowSchedule(Callback):
    """Evaluates at exactly the scheduled steps, step 0 included. `max_steps` is for a run with no `StopPolicy`."""

    def __init__(self, evaluations: EvaluationSchedule, max_steps: float = math.inf) -> None:
        self._evaluations, self._max_steps = evaluations, max_steps

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and self._evaluations.is_due(0):
            evaluate_now(trainer)
        trainer.should_stop |= trainer.global_step >= self._max_steps

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        evaluate_after_this_batch(trainer, self._evaluations.is_due(trainer.global_step))


class AtStepBoundary(Callback):
    """Calls `at_boundary` once a step is wholly done: after its evaluation, if it has one."""

    def __init__(self, evaluations: EvaluationSchedule) -> None:
        self.evaluations = evaluations

    def at_boundary(self, trainer: Trainer) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not self.evaluations.is_due(trainer.global_step):
            self.at_boundary(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > 0:
            self.at_boundary(trainer)

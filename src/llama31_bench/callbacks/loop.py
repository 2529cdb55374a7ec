"""Steers Lightning's training loop. Everything that reaches into its loops is here."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from llama31_bench.rules.schedules import EvaluationSchedule


def end_after_this_step(trainer: Trainer) -> None:
    """An evaluation that is due still runs, and no other does.

    `trainer.should_stop` would make Lightning evaluate off the schedule, and turning validation off against that
    could drop an evaluation that was due.
    """
    trainer.fit_loop.epoch_loop.max_steps = trainer.global_step


def is_ending(trainer: Trainer) -> bool:
    return trainer.should_stop or trainer.global_step >= trainer.max_steps


def evaluate_after_this_batch(trainer: Trainer, due: bool) -> None:
    """For `on_train_batch_end`. Lightning validates when its batch count is a multiple of `val_check_batch`."""
    trainer.val_check_batch = 1 if due else 2**62


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def is_logging_step(trainer: Trainer) -> bool:
    interval: int = vars(trainer)["log_every_n_steps"]
    return interval > 0 and trainer.global_step % interval == 0


class FollowSchedule(Callback):
    """Evaluates at exactly the scheduled steps, step 0 included, and ends the run at `max_steps`, even if 0."""

    def __init__(self, evaluations: EvaluationSchedule, max_steps: int) -> None:
        self._evaluations, self._max_steps = evaluations, max_steps

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and self._evaluations.is_due(0):
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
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

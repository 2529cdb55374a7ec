"""Decides at each step boundary whether the run ends, pauses or saves."""

import sys
from collections.abc import Callable
from typing import Protocol

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from llama31_bench.callbacks import ranks
from llama31_bench.callbacks.loop import AtStepBoundary, end_after_this_step, is_ending
from llama31_bench.callbacks.mlperf import MLPerfCallback
from llama31_bench.config.run import Run
from llama31_bench.errors import RunFailed

_SECONDS_TO_SAVE = 3600  # the watchdog's limit is for steps


class Saver(Protocol):
    @property
    def is_saving(self) -> bool: ...

    @property
    def is_still_writing(self) -> bool: ...

    def begin(self, step: int, eval_losses: list[float]) -> None: ...

    def finish(self) -> str | None: ...


class StopsAndCheckpoints(AtStepBoundary):
    """Goes after `MLPerfCallback`. A step's evaluation comes before its checkpoint, so a resume never owes one."""

    def __init__(
        self, run: Run, mlperf: MLPerfCallback, saver: Saver, signalled: Callable[[], bool], eval_losses: list[float]
    ) -> None:
        super().__init__(run.evaluations)
        self._run, self._mlperf, self._saver, self._signalled = run, mlperf, saver, signalled
        self._eval_losses = list(eval_losses)
        self.reason: str | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._eval_losses.append(float(trainer.callback_metrics["val_loss"]))
        super().on_validation_end(trainer, pl_module)

    def at_boundary(self, trainer: Trainer) -> None:
        step, every = trainer.global_step, self._run.config.checkpoint.every_steps
        signalled, writing, stale = ranks.on_any_rank(
            trainer, self._signalled(), self._saver.is_still_writing, self._is_stale()
        )
        if self._mlperf.is_target_reached or self._aborts(trainer, stale):
            end_after_this_step(trainer)
        elif signalled or is_ending(trainer):  # what ends it otherwise is `PreemptiveStop`
            self.reason = "a signal asked for a pause" if signalled else "it was to pause at this step"
            self._save_now(trainer)
            self._mlperf.paused = True
            end_after_this_step(trainer)
        elif every and step % every == 0:
            self._finish_background_save(trainer)
            self._saver.begin(step, self._eval_losses)
        elif self._saver.is_saving and not writing:
            self._finish_background_save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After `run_stop`, and so off the clock."""
        self._finish_background_save(trainer)
        if self._run.config.checkpoint.at_end and not (self._mlperf.paused or self._mlperf.diverged):
            self._save_now(trainer)

    def _is_stale(self) -> bool:
        patience, losses = self._run.config.stop.patience, self._eval_losses
        return patience is not None and len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])

    def _aborts(self, trainer: Trainer, stale: bool) -> bool:
        if self._mlperf.diverged:
            self.reason = "the loss is not a number"
        elif stale:
            self.reason = f"no improvement in {self._run.config.stop.patience} evaluations (stop.patience)"
        else:
            return trainer.global_step >= self._run.max_steps
        _alert(trainer, f"Aborted at step {trainer.global_step}: {self.reason}")
        return True

    def _save_now(self, trainer: Trainer) -> None:
        self._finish_background_save(trainer)
        self._saver.begin(trainer.global_step, self._eval_losses)
        if failure := self._saver.finish():
            raise RunFailed(f"{failure}. Earlier checkpoints are untouched.")

    def _finish_background_save(self, trainer: Trainer) -> None:
        """Its failure costs no more than a checkpoint, so training goes on."""
        self._mlperf.feed_watchdog(_SECONDS_TO_SAVE)
        if self._saver.is_saving and (failure := self._saver.finish()) and trainer.is_global_zero:
            print(f"warning: {failure}. Earlier checkpoints are untouched.", file=sys.stderr)
            _alert(trainer, failure)


def _alert(trainer: Trainer, text: str) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, WandbLogger):
            logger.experiment.alert(title="llama31-bench", text=text)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("alert", text, trainer.global_step)

"""Saves checkpoints: every so many steps, at a pause, and at the end."""

from typing import Protocol

from lightning.pytorch import LightningModule, Trainer

from llama31_bench.callbacks.alerts import alert
from llama31_bench.callbacks.loop import AtStepBoundary
from llama31_bench.callbacks.ranks import on_any_rank
from llama31_bench.callbacks.stop_policy import Stop, StopPolicy
from llama31_bench.config.run import Run
from llama31_bench.console import warn
from llama31_bench.errors import RunFailed


class Saver(Protocol):
    @property
    def is_saving(self) -> bool: ...

    @property
    def is_still_writing(self) -> bool: ...

    def begin(self, step: int, eval_losses: list[float]) -> None: ...

    def finish(self) -> str | None: ...


class SaveCheckpoints(AtStepBoundary):
    """Goes last. A step's evaluation comes before its checkpoint, so a resume never owes one."""

    def __init__(self, run: Run, stops: StopPolicy, saver: Saver, saved_step: int | None = None) -> None:
        """`saved_step` is one that the run folder has a checkpoint of already."""
        super().__init__(run.evaluations)
        self._settings, self._stops, self._saver, self._saved_step = run.config.checkpoint, stops, saver, saved_step

    def at_boundary(self, trainer: Trainer) -> None:
        self._stops.decide(trainer)
        every = self._settings.every_steps
        if self._stops.is_pause:
            self._save_now(trainer)
        elif self._stops.stop:
            return
        elif every and trainer.global_step % every == 0:
            self._finish_background_save(trainer)
            self._saver.begin(trainer.global_step, list(self._stops.eval_losses))
        elif self._saver.is_saving and not on_any_rank(trainer, self._saver.is_still_writing)[0]:
            self._finish_background_save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After `run_stop`, and so off the clock."""
        self._finish_background_save(trainer)
        is_wanted = self._settings.at_end and not (self._stops.is_pause or self._stops.stop == Stop.NOT_A_NUMBER)
        if is_wanted and trainer.global_step != self._saved_step:
            self._save_now(trainer)

    def _save_now(self, trainer: Trainer) -> None:
        self._finish_background_save(trainer)
        self._stops.saving()
        self._saver.begin(trainer.global_step, self._stops.eval_losses)
        if failure := self._saver.finish():
            raise RunFailed(f"{failure}. Earlier checkpoints are untouched.")

    def _finish_background_save(self, trainer: Trainer) -> None:
        """Its failure costs no more than a checkpoint, so training goes on."""
        self._stops.saving()
        if self._saver.is_saving and (failure := self._saver.finish()) and trainer.is_global_zero:
            warn(f"{failure}. Earlier checkpoints are untouched.")
            alert(trainer, failure)

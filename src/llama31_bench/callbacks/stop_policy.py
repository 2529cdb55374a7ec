"""Decides every stop: the target, a NaN, patience, the step limit, a signal, a planned pause and a hang."""

import math
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from typing import Any, Self, SupportsFloat

from lightning.pytorch import Trainer

from llama31_bench.callbacks.alerts import alert
from llama31_bench.callbacks.loop import end_after_this_step, is_ending, is_logging_step
from llama31_bench.callbacks.ranks import on_any_rank
from llama31_bench.callbacks.readings import readings_of
from llama31_bench.callbacks.watchdog import Watchdog
from llama31_bench.config.run import Run
from llama31_bench.run_folder.folder import RunFolder


class Stop(Enum):
    """Of several at one step, the first counts."""

    SIGNAL_BEFORE_START = "a signal came during initialization"
    NOT_A_NUMBER = "the loss or its gradient is not a number"
    TARGET = "the target was reached"
    PATIENCE = "no improvement in {patience} evaluations (stop.patience)"
    STEP_LIMIT = "the step limit was reached"
    SIGNAL = "a signal asked for a pause"  # also Slurm's, ahead of its time limit
    PAUSE_STEP = "it was to pause at this step"


class StopPolicy:
    """Every rank makes the same calls, and gets the same answer. Without a `run`, only a NaN and the target count.

    Within `with`, a rank that hangs is ended: in a step, or in whatever `initializing` or `saving` has announced.
    """

    def __init__(
        self, run: Run | None = None, signalled: Callable[[], bool] = bool, eval_losses: Iterable[float] = ()
    ) -> None:
        self._run, self._signalled, self.eval_losses = run, signalled, list(eval_losses)
        self._patience = run.config.stop.patience if run else None
        self._met: set[Stop] = set()
        self._first_step = 0
        self.watchdog: Watchdog | None = None

    @property
    def stop(self) -> Stop | None:
        return next((stop for stop in Stop if stop in self._met), None)

    @property
    def reason(self) -> str | None:
        return self.stop.value.format(patience=self._patience) if self.stop else None

    @property
    def is_pause(self) -> bool:
        return self.stop in (Stop.SIGNAL_BEFORE_START, Stop.SIGNAL, Stop.PAUSE_STEP)

    def before_start(self, trainer: Trainer) -> None:
        self._met.clear()
        self._first_step = trainer.global_step
        if readings := readings_of(trainer):
            readings.signalled = self._signalled
        self._vote(trainer, (), {Stop.SIGNAL_BEFORE_START: self._signalled()})

    def after_step(self, trainer: Trainer, losses: Iterable[Any]) -> None:
        if self._run and (readings := readings_of(trainer)):  # the votes came with the loss
            readings.receive(newest_too=self._may_stop_or_save(self._run, trainer.global_step))
            if any(each.signalled or not each.is_finite for each in readings.latest):
                readings.receive(newest_too=True)
            signalled, is_finite = any(e.signalled for e in readings.latest), all(e.is_finite for e in readings.latest)
            self._note(trainer, {Stop.SIGNAL: signalled, Stop.NOT_A_NUMBER: not is_finite})
            return
        if self._run:  # in a user's script, a gradient scaler may overflow on purpose
            losses = [sum(losses, trainer.callback_metrics.get("grad_norm", 0.0))]  # one read from the device
        if self._run or is_logging_step(trainer):  # Lightning waits for the device then in any case
            self._vote(trainer, losses, {Stop.SIGNAL: self._signalled()})

    def after_evaluation(self, trainer: Trainer, losses: Collection[float], reached_target: bool) -> None:
        """Rank 0's loss is the one in the log, so it decides for all."""
        self.eval_losses += losses
        patience, seen = self._patience or len(self.eval_losses), self.eval_losses
        is_stale = len(seen) > patience and min(seen[-patience:]) >= min(seen[:-patience])
        votes = {Stop.TARGET: reached_target, Stop.PATIENCE: is_stale} if trainer.is_global_zero else {}
        votes[Stop.SIGNAL] = self._signalled() and trainer.global_step > 0  # a pause needs a step to save
        self._vote(trainer, losses, votes)

    def decide(self, trainer: Trainer) -> None:
        """From the last vote and the step, with no traffic. A stop takes effect after the step's evaluation, if due."""
        if self._run and not self._met and is_ending(trainer):  # `PreemptiveStop` does that
            self._met.add(Stop.PAUSE_STEP)
        if self._run and trainer.global_step >= self._run.max_steps:
            self._met.add(Stop.STEP_LIMIT)
        if self._met and trainer.validating:
            trainer.should_stop = True
        elif self._met:
            end_after_this_step(trainer)

    def _vote(self, trainer: Trainer, losses: Iterable[SupportsFloat], votes: dict[Stop, bool]) -> None:
        votes[Stop.NOT_A_NUMBER] = not all(map(math.isfinite, losses))
        agreed = on_any_rank(trainer, *(votes.get(stop, False) for stop in Stop))
        self._note(trainer, dict(zip(Stop, agreed, strict=True)))

    def _may_stop_or_save(self, run: Run, step: int) -> bool:
        every, last = run.config.checkpoint.every_steps, min(run.max_steps, run.next_pause(self._first_step))
        return run.evaluations.is_due(step) or step >= last or bool(every and step % every == 0)

    def _note(self, trainer: Trainer, agreed: dict[Stop, bool]) -> None:
        before = self.stop
        self._met |= {stop for stop, is_met in agreed.items() if is_met}
        if self._run and self.stop != before and self.stop in (Stop.NOT_A_NUMBER, Stop.PATIENCE):
            alert(trainer, f"Aborted at step {trainer.global_step}: {self.reason}")
        if self._met:
            self.decide(trainer)

    def __enter__(self) -> Self:
        assert self._run
        folder = RunFolder(self._run.output_dir)
        self.watchdog = Watchdog(self._run.config.stop.max_step_seconds, folder.stacks, folder.ranks)
        self.watchdog.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.watchdog:
            self.watchdog.stop()

    def initializing(self, what: str) -> None:
        if self.watchdog and self._run:
            self.watchdog.allow(self._run.max_init_seconds, what, "stop.max_init_seconds")

    def saving(self) -> None:
        if self.watchdog and self._run:
            self.watchdog.allow(self._run.config.stop.max_save_seconds, "saving a checkpoint", "stop.max_save_seconds")

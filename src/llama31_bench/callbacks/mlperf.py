"""Writes a run's MLPerf events, and tells its `StopPolicy` of each step and evaluation."""

import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from llama31_bench.callbacks import ranks
from llama31_bench.callbacks.bases import Callback
from llama31_bench.callbacks.metrics_logger import MetricsLogger
from llama31_bench.callbacks.mllogger import MLLogger
from llama31_bench.callbacks.stop_policy import Stop, StopPolicy
from llama31_bench.callbacks.watchdog import Watchdog
from llama31_bench.compat.lightning import evaluate_after_this_batch, is_accumulating
from llama31_bench.console import warn
from llama31_bench.errors import BadInput
from llama31_bench.rules.benchmarks import Llama8B, Llama405B, init_seconds

CACHES_CLEARED = "MLPERF_CACHES_CLEARED"  # set to 1 by a launcher that dropped the page cache on every node


class MLPerfCallback(Callback):
    """Takes the arguments of either version of the MLCommons reference.

    The fifth is `configs`, the settings to log, or `eval_every`: the steps between evaluations from the first on.
    `started_at` is when initialization began, by default now. A `resumed` run goes on in a log whose clock runs.
    """

    def __init__(
        self,
        global_batch_size: int,
        micro_batch_size: int,
        sequence_length: int,
        init_global_step: int,
        eval_every: int | Mapping[str, Any] | None = None,
        configs: Mapping[str, Any] | None = None,
        *,
        mllogger: MLLogger | None = None,
        started_at: float | None = None,
        resumed: bool = False,
        stack_dir: Path | None = None,
        stops: StopPolicy | None = None,
    ) -> None:
        if isinstance(eval_every, Mapping):
            eval_every, configs = None, eval_every
        self.gbs, self.mbs, self.seq_len = global_batch_size, micro_batch_size, sequence_length
        self.init_global_step, self.eval_every = init_global_step, eval_every
        self.configs = configs if configs is not None else {}
        self.mllogger, self.stops = mllogger or MLLogger(), stops or StopPolicy()
        self.status = "aborted"
        self.is_target_reached = False
        self.diverged = False
        self.paused = False  # set it before training ends to leave the clock running
        self._started_at, self._resumed, self._stack_dir = started_at or time.time(), resumed, stack_dir
        self._is_backdated, self._running, self._in_block = started_at is not None, False, False
        self._first_evaluation: int | None = None
        self._is_fed = False  # an evaluation has given each `MetricsLogger` its loss
        self._watchdog: Watchdog | None = None  # if it is this callback that started one
        self._val_losses: dict[MetricsLogger, float] = {}

        is_8b = self.configs.get("eval_samples") == Llama8B.eval_samples
        MLLogger.default_benchmark = self.configs.get("submission_benchmark", (Llama8B if is_8b else Llama405B).name)

    def consumed_samples(self, trainer: Trainer) -> int:
        return trainer.global_step * self.gbs

    def set_success_status(self) -> None:
        self.status, self.is_target_reached = "success", True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for logger in _metrics_loggers(trainer):
            logger.mllogger, logger.on_val_loss = self.mllogger, partial(self._val_losses.__setitem__, logger)
        if stage == "fit" and not self._is_backdated:
            self._log_init_start()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stops.before_start(trainer)
        if self.stops.stop:
            return
        if self._is_backdated:  # only now, so that a job which never starts leaves no log
            self._log_init_start()
        if self._resumed:
            self.mllogger.event(key="run_resume", metadata=self._progress(trainer) | {"ranks": trainer.world_size})
        else:
            self._log_settings(trainer)
            self._start_clock(trainer)
        ranks.barrier(trainer)  # or another rank could read data before rank 0 has started the clock
        self._running = True
        if trainer.is_global_zero and not (_metrics_loggers(trainer) and trainer.enable_validation):
            warn("the Trainer has no MetricsLogger or no validation, so no evaluation will stop this run at its target")
        if not self.stops.watchdog and (limits := [each.train_step_time_atol for each in _metrics_loggers(trainer)]):
            self._watchdog = self.stops.watchdog = Watchdog(min(*limits, 1e8), self._stack_dir)
            self._watchdog.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.feed_watchdog()
        self.stops.decide(trainer)  # a job may begin at its step limit

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.feed_watchdog()
        if not self._in_block:
            self.mllogger.start(key="block_start", metadata=self._progress(trainer))
            self._in_block = True

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self.eval_every and self._first_evaluation is not None:
            self._schedule_evaluation(trainer, self.eval_every, self._first_evaluation)
        logged = trainer.callback_metrics
        self.stops.after_step(trainer, (logged.get(each.train_loss_key, 0.0) for each in _metrics_loggers(trainer)))
        self.diverged |= self.stops.stop == Stop.NOT_A_NUMBER

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._running:
            self._end_block(trainer)
            self.mllogger.start(key="eval_start", metadata=self._progress(trainer))
            self._val_losses.clear()
            if self.eval_every and self._first_evaluation is None:
                self._first_evaluation, trainer.val_check_interval = trainer.global_step, self.eval_every

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self.feed_watchdog()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._running:  # a sanity check, or `trainer.validate`
            return
        self._require_val_losses(trainer)
        for logger, loss in self._val_losses.items():
            logger.record(loss, self.consumed_samples(trainer))
        self.mllogger.end(key="eval_stop", metadata=self._progress(trainer))
        reached = any(logger.is_target_reached for logger in _metrics_loggers(trainer))
        self.stops.after_evaluation(trainer, self._val_losses.values(), reached)
        self.diverged |= self.stops.stop == Stop.NOT_A_NUMBER
        if self.stops.stop == Stop.TARGET:
            self.set_success_status()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.paused |= self.stops.is_pause
        if not self._running:
            return
        ranks.barrier(trainer)
        with self.mllogger.together():
            self._end_block(trainer)
            if self.paused:
                self.mllogger.event(key="run_pause", metadata=self._progress(trainer))
            else:
                self.mllogger.end(key="epoch_stop", metadata=self._progress(trainer))
                self.mllogger.end(key="run_stop", metadata=self._progress(trainer) | {"status": self.status})
                self.mllogger.event(key="train_samples", value=self.consumed_samples(trainer))
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def feed_watchdog(self, extra_seconds: float = 0) -> None:
        if self.stops.watchdog:
            self.stops.watchdog.feed(extra_seconds)

    def _require_val_losses(self, trainer: Trainer) -> None:
        """Without one, the run would never reach its target. Rank 0's counts, and the others must not wait for it."""
        unfed = [logger for logger in _metrics_loggers(trainer) if logger not in self._val_losses]
        if self._is_fed or not ranks.on_any_rank(trainer, trainer.is_global_zero and bool(unfed))[0]:
            self._is_fed = True
            return
        logger = (unfed or _metrics_loggers(trainer))[0]
        raise BadInput(
            f"val_loss_key: the evaluation gave MetricsLogger no {logger.val_loss_key!r}. It has seen these keys: "
            f"{', '.join(sorted(logger.keys_seen)) or 'none'}. Pass one of them as val_loss_key, or log that key."
        )

    def _start_clock(self, trainer: Trainer) -> None:
        """The rules put any initialization past their limit on the clock. Logged as it came, it would void the run."""
        limit = init_seconds(self.configs.get("submission_division") or os.environ.get("MLPERF_SUBMISSION_DIVISION"))
        now, latest = int(time.time() * 1000), int(self._started_at * 1000) + limit * 1000 - 1
        if now > latest and trainer.is_global_zero:
            warn(f"initialization outlasted {limit // 60} minutes, so {(now - latest) / 1000:,.0f} s are on the clock")
        with self.mllogger.together():
            self.mllogger.end(key="init_stop", time_ms=min(now, latest))
            self.mllogger.start(key="run_start", time_ms=min(now, latest))
            self.mllogger.start(key="epoch_start", metadata=self._progress(trainer))

    def _log_init_start(self) -> None:
        if not self._resumed:
            began = int(self._started_at * 1000)
            self.mllogger.event(key="cache_clear", value=os.environ.get(CACHES_CLEARED) == "1", time_ms=began)
            self.mllogger.start(key="init_start", time_ms=began)

    def _log_settings(self, trainer: Trainer) -> None:
        known = {
            "global_batch_size": self.gbs,
            "micro_batch_size": self.mbs,
            "max_sequence_length": self.seq_len,
            "init_checkpoint_step": self.init_global_step,
            **({"max_steps": trainer.max_steps} if trainer.max_steps > 0 else {}),
        }
        self.mllogger.submission_info(self.configs)
        for key, value in (known | dict(self.configs)).items():
            if not key.startswith("submission_"):
                self.mllogger.event(key=key, value=value)

    def _schedule_evaluation(self, trainer: Trainer, every: int, first: int) -> None:
        """Lightning's own interval counts from batch 0, and not from the first evaluation."""
        steps = trainer.global_step - first
        due = steps > 0 and steps % every == 0 and not is_accumulating(trainer)
        evaluate_after_this_batch(trainer, due)

    def _end_block(self, trainer: Trainer) -> None:
        if self._in_block:
            self.mllogger.end(key="block_stop", metadata=self._progress(trainer))
            self._in_block = False

    def _finish(self) -> None:
        self._running = False
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = self.stops.watchdog = None

    def _progress(self, trainer: Trainer) -> dict[str, Any]:
        return {"samples_count": self.consumed_samples(trainer)}


def _metrics_loggers(trainer: Trainer) -> list[MetricsLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, MetricsLogger)]

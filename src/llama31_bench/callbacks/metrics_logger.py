"""Turns Lightning's metrics into `eval_accuracy` events."""

from collections.abc import Callable, Mapping
from typing import Any

from llama31_bench.callbacks.bases import Logger
from llama31_bench.callbacks.mllogger import MLLogger
from llama31_bench.callbacks.watchdog import StepTimeout


class MetricsLogger(Logger):
    """Logs each validation loss and notes whether it met the target; `MLPerfCallback` then ends the run."""

    def __init__(
        self,
        init_global_step: int,
        global_batch_size: int,
        seq_length: int,
        target_log_ppl: float,
        train_loss_key: str = "reduced_train_loss",
        val_loss_key: str = "val_loss",
        train_step_time_in_s: str = "train_step_timing in s",
        train_step_time_atol: float = 7200,
    ) -> None:
        super().__init__()
        self.init_global_step = init_global_step
        self.gbs = global_batch_size
        self.seq_len = seq_length
        self.target = target_log_ppl
        self.train_loss_key = train_loss_key
        self.val_loss_key = val_loss_key
        self.train_step_time_in_s = train_step_time_in_s
        self.train_step_time_atol = train_step_time_atol
        self.is_target_reached = False
        self.val_loss: float | None = None
        self.keys_seen: set[str] = set()
        self.mllogger = MLLogger()
        self.on_val_loss: Callable[[float], None] | None = None  # set by `MLPerfCallback`, which sees the trainer

    @property
    def name(self) -> str:
        return "mlperf-metrics"

    @property
    def version(self) -> int:
        return 1

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`MLPerfCallback` logs them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.keys_seen.update(metrics)
        if self.val_loss_key in metrics:
            self.log_validation_loss(metrics, step or 0)
        if (seconds := metrics.get(self.train_step_time_in_s, 0)) > self.train_step_time_atol:
            raise StepTimeout(f"a step took {seconds:g} s, over the limit of {self.train_step_time_atol:g} s")

    def log_validation_loss(self, metrics: Mapping[str, float], step: int) -> None:
        loss = float(metrics[self.val_loss_key])
        if self.on_val_loss:
            self.on_val_loss(loss)
        else:
            # Lightning adds "epoch" exactly when `step` is its own counter, which is then one short of `global_step`.
            self.record(loss, (step + ("epoch" in metrics)) * self.gbs)

    def record(self, loss: float, samples: int) -> None:
        # The checker's open-division rules for 5.0.0 and 5.1.0 want `epoch_num` as well.
        self.mllogger.event(key="eval_accuracy", value=loss, metadata={"samples_count": samples, "epoch_num": samples})
        self.val_loss = loss
        self.is_target_reached |= loss <= self.target

"""Measures each step, and writes `metrics.jsonl`."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from llama31_bench.callbacks.loop import AtStepBoundary
from llama31_bench.callbacks.metrics_logger import MetricsLogger
from llama31_bench.callbacks.readings import Reading, readings_of
from llama31_bench.callbacks.throughput import throughput
from llama31_bench.config.run import Run


class StepMetrics(AtStepBoundary):
    """Goes after `MLPerfCallback`, whose `StopPolicy` receives the readings. A step's line waits for its own."""

    def __init__(self, run: Run, path: Path, peak_flops: float) -> None:
        super().__init__(run.evaluations)
        self._run, self._path, self._peak_flops = run, path, peak_flops
        self._began = 0.0
        self._rates: dict[int, float] = {}
        self.latest: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._rates[trainer.global_step + 1] = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        readings = found.latest if (found := readings_of(trainer)) else [self._logged(trainer)]
        self._lap()
        for step, seconds, loss, grad_norm, _ in readings:
            speed = throughput(self._run, seconds, self._peak_flops, trainer.strategy.root_device)
            values = {"samples": step * self._run.global_batch_size, "loss": loss, "grad_norm": grad_norm}
            self.latest = {"step": step, **values, "lr": self._rates.pop(step), "step_seconds": seconds, **speed}
            for logger in trainer.loggers:
                if not isinstance(logger, MetricsLogger):
                    logger.log_metrics({k: v for k, v in self.latest.items() if k != "step"}, step)
            if not self.evaluations.is_due(step):
                self.at_boundary(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.latest |= {"eval_loss": float(trainer.callback_metrics["val_loss"]), "eval_seconds": self._lap()}
        super().on_validation_end(trainer, pl_module)

    def at_boundary(self, trainer: Trainer) -> None:
        """JSON has no NaN."""
        if trainer.is_global_zero:
            line = {key: value if math.isfinite(value) else None for key, value in self.latest.items()}
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")

    def _lap(self) -> float:
        began, self._began = self._began, time.perf_counter()
        return self._began - began

    def _logged(self, trainer: Trainer) -> Reading:
        """By NeMo's names, for a module without readings."""
        logged = trainer.callback_metrics
        loss, grad_norm = torch.stack([logged["reduced_train_loss"], logged["grad_norm"]]).tolist()
        return Reading(trainer.global_step, self._lap(), loss, grad_norm)

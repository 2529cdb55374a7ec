"""What an engine is given for one job: weights, data, and the callbacks, loggers and settings of its Trainer."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback, PreemptiveStop
from llama31_bench.callbacks.garbage import CollectGarbageTogether
from llama31_bench.callbacks.loop import FollowSchedule
from llama31_bench.callbacks.progress import ShowProgress
from llama31_bench.callbacks.ranks import is_rank_zero
from llama31_bench.callbacks.step_metrics import StepMetrics
from llama31_bench.callbacks.stops import StopsAndCheckpoints
from llama31_bench.callbacks.trace import Trace
from llama31_bench.checkpoint.nemo import NemoWeights
from llama31_bench.checkpoint.saver import Saver
from llama31_bench.checkpoint.torch_dist import Piece
from llama31_bench.checkpoint.weights import Weights
from llama31_bench.config.logged import logged_settings
from llama31_bench.config.run import Run
from llama31_bench.data.batches import Sequences
from llama31_bench.engine.loggers import optional_loggers
from llama31_bench.engine.resume import Start
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.engine.speed import peak_of
from llama31_bench.results.folder import RunFolder


@dataclass
class Job:
    run: Run
    device: torch.device
    start: Start
    weights: Weights
    stored: NemoWeights | None  # the checkpoint that it resumes from
    sequences: tuple[Sequences, Sequences]  # training and validation
    data_fingerprints: dict[str, str]
    pause: PauseRequest
    started_at: float
    held: ExitStack  # closed when training has ended
    stops: StopsAndCheckpoints = field(init=False)

    def trainer_settings(self, snapshot: Callable[[], list[Piece]]) -> dict[str, Any]:
        run, step, stop = self.run, self.start.step, self.run.config.stop
        target = MetricsLogger(
            step, run.global_batch_size, run.sequence_length, run.target, train_step_time_atol=stop.max_step_seconds
        )
        return {
            "accelerator": self.device.type,
            "devices": 1,  # the strategy knows the ranks
            "callbacks": self._callbacks(
                self.held.enter_context(closing(Saver(run, self.data_fingerprints, snapshot)))
            ),
            "logger": [target, *optional_loggers(run)],
            "max_steps": max(run.max_steps, step + 1),  # or Lightning would skip the run, and its log
            "max_epochs": 1,
            "val_check_interval": 1,  # `FollowSchedule` takes over
            "check_val_every_n_epoch": None,
            "num_sanity_val_steps": 0,  # it would read data before the clock starts
            "log_every_n_steps": 1,
            "use_distributed_sampler": False,
            "inference_mode": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }

    def _callbacks(self, saver: Saver) -> list[Any]:
        """Each may rely on those before it."""
        run, start, stop, folder = self.run, self.start, self.run.config.stop, RunFolder(self.run.output_dir)
        mlperf = MLPerfCallback(
            run.global_batch_size,
            run.layout.micro_batch_size,
            run.sequence_length,
            start.step,
            configs=logged_settings(run, start.step),
            mllogger=MLLogger(folder.log, echo=False),
            started_at=self.started_at,
            resumed=start.goes_on_in(folder),
            stack_dir=folder.stacks,
        )
        pauses = [step for step in (stop.on_step or 0, start.step + (stop.steps_per_job or 0)) if step > start.step]
        metrics = StepMetrics(run, folder.metrics, peak_of(run, self.device).flops)
        self.stops = StopsAndCheckpoints(run, mlperf, saver, lambda: self.pause.signal is not None, start.eval_losses)
        return [
            mlperf,
            FollowSchedule(run.evaluations, run.max_steps),
            *([PreemptiveStop(min(pauses))] if pauses else []),
            CollectGarbageTogether(run.config.kernels.gc_every_steps),
            Trace(run),
            metrics,
            *([ShowProgress(run, metrics)] if is_rank_zero() else []),
            self.stops,
        ]

"""The callbacks, loggers and Trainer settings of a run, whatever the engine."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback, PreemptiveStop
from llama31_bench.callbacks.garbage import CollectGarbageTogether
from llama31_bench.callbacks.loop import FollowSchedule
from llama31_bench.callbacks.progress import ShowProgress
from llama31_bench.callbacks.ranks import is_rank_zero
from llama31_bench.callbacks.step_metrics import StepMetrics
from llama31_bench.callbacks.stops import Saver, StopsAndCheckpoints
from llama31_bench.callbacks.trace import Trace
from llama31_bench.config.logged import logged_settings
from llama31_bench.config.run import Run
from llama31_bench.engine.loggers import optional_loggers
from llama31_bench.engine.resume import Start
from llama31_bench.results.folder import RunFolder


class Harness:
    def __init__(
        self, run: Run, start: Start, saver: Saver, signalled: Callable[[], bool], started_at: float, peak_flops: float
    ) -> None:
        folder, stop = RunFolder(run.output_dir), run.config.stop
        mlperf = MLPerfCallback(
            run.global_batch_size,
            run.layout.micro_batch_size,
            run.sequence_length,
            start.step,
            configs=logged_settings(run, start.step),
            mllogger=MLLogger(folder.log, echo=False),
            started_at=started_at,
            resumed=start.goes_on_in(folder),
            stack_dir=folder.stacks,
        )
        pauses = [step for step in (stop.on_step or 0, start.step + (stop.steps_per_job or 0)) if step > start.step]
        metrics = StepMetrics(run, folder.metrics, peak_flops)
        self.stops = StopsAndCheckpoints(run, mlperf, saver, signalled, start.eval_losses)
        self.callbacks: list[Callback] = [  # each may rely on those before it
            mlperf,
            FollowSchedule(run.evaluations, run.max_steps),
            *([PreemptiveStop(min(pauses))] if pauses else []),
            CollectGarbageTogether(run.config.kernels.gc_every_steps),
            Trace(run),
            metrics,
            *([ShowProgress(run, metrics)] if is_rank_zero() else []),
            self.stops,
        ]
        target = MetricsLogger(
            start.step,
            run.global_batch_size,
            run.sequence_length,
            run.target,
            train_step_time_atol=stop.max_step_seconds,
        )
        self.loggers = [target, *optional_loggers(run)]
        self._max_steps = max(run.max_steps, start.step + 1)  # or Lightning would skip the run, and its log

    def trainer_settings(self) -> dict[str, Any]:
        return {
            "callbacks": self.callbacks,
            "logger": self.loggers,
            "max_steps": self._max_steps,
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

"""One rank's whole run."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from llama31_bench.callbacks import MetricsLogger, MLLogger, MLPerfCallback, PreemptiveStop
from llama31_bench.callbacks.garbage import CollectGarbageTogether
from llama31_bench.callbacks.loop import FollowSchedule
from llama31_bench.callbacks.saving import SaveCheckpoints
from llama31_bench.callbacks.stop_policy import StopPolicy
from llama31_bench.checkpoint.saver import Saver
from llama31_bench.config.logged import logged_settings
from llama31_bench.config.placement import Placement
from llama31_bench.config.run import Run
from llama31_bench.data.module import build_indices, open_sequences
from llama31_bench.data.sources import verify_sources
from llama31_bench.engine import environment
from llama31_bench.engine.distributed import connected, on_rank_zero
from llama31_bench.engine.engines import engine_class
from llama31_bench.engine.monitors import close_loggers, monitors, optional_loggers
from llama31_bench.engine.start import find_start, starting_weights
from llama31_bench.engine.tracking import tracked
from llama31_bench.results.summary import write_summary
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.resume import Start, prepare_folder


def train(run: Run, placement: Placement, signalled: Callable[[], bool], started_at: float) -> dict[str, Any]:
    """Returns the run's summary."""
    with connected(run, placement, signalled) as device, ExitStack() as held:
        with StopPolicy(run, signalled) as stops:
            stops.initializing("opening the run folder and the weights")
            start = find_start(run, held)
            run, stops.eval_losses = start.run, start.eval_losses
            if start.has_stopped:
                return summarize(run, None, "the job was killed as it finished", device)
            weights = starting_weights(start, device)
            on_rank_zero(lambda: prepare_folder(start))
            held.enter_context(tracked(RunFolder(run.output_dir)))

            stops.initializing("indexing the data")
            on_rank_zero(lambda: build_indices(run))
            data = open_sequences(run)

            stops.initializing("loading and warming up the model")
            engine = engine_class(run)(start, weights, device)
            saver = held.enter_context(closing(Saver(start, engine.snapshot)))
            loggers = [metrics_logger(start), *optional_loggers(run)]
            trainer = engine.fit(data, [verifying(run), *callbacks(start, stops, saver, device, started_at)], loggers)
        close_loggers(trainer)
        return summarize(run, trainer.global_step, stops.reason, device)


def callbacks(start: Start, stops: StopPolicy, saver: Saver, device: torch.device, started_at: float) -> list[Callback]:
    """Each may rely on those before it."""
    run, step = start.run, start.step
    log, settings = MLLogger(RunFolder(run.output_dir).log, echo=False), logged_settings(run, step)
    sizes = run.global_batch_size, run.layout.micro_batch_size, run.sequence_length
    return [
        MLPerfCallback(
            *sizes, step, settings, mllogger=log, started_at=started_at, resumed=start.continues_log, stops=stops
        ),
        FollowSchedule(run.evaluations),
        PreemptiveStop(run.next_pause(step)),
        CollectGarbageTogether(run.config.kernels.gc_every_steps),
        *monitors(run, device),
        SaveCheckpoints(run, stops, saver, saved_step=step if start.continues_log else None),
    ]


def verifying(run: Run) -> Callback:
    """Just after `run_start`, since the rules let nothing read the data set sooner."""
    return LambdaCallback(on_train_epoch_start=lambda *_: on_rank_zero(lambda: verify_sources(run)))


def metrics_logger(start: Start) -> MetricsLogger:
    return MetricsLogger(start.step, start.run.global_batch_size, start.run.sequence_length, start.run.target)


def summarize(run: Run, steps: int | None, reason: str | None, device: torch.device) -> dict[str, Any]:
    return on_rank_zero(lambda: write_summary(run, steps, reason, environment.describe(device)))

"""A whole run, as each rank goes through it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from llama31_bench.checkpoint.initial import initial_weights
from llama31_bench.checkpoint.nemo import NemoWeights
from llama31_bench.config.run import Run
from llama31_bench.data.module import build_indices, open_sequences
from llama31_bench.engine import environment
from llama31_bench.engine.admission import Admission
from llama31_bench.engine.distributed import connected, on_rank_zero
from llama31_bench.engine.loggers import close_loggers
from llama31_bench.engine.placement import Placement
from llama31_bench.engine.resume import find_start, ready_folder
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.engine.trainer import Job
from llama31_bench.results.summary import write_summary


def train(
    run: Run,
    admit: Callable[[], Admission],
    placement: Placement,
    pause: PauseRequest,
    started_at: float,
    show: Callable[[dict[str, Any]], None],
) -> str:
    """Returns the run's status. Rank 0 calls `admit` first, and `show` with the summary last."""
    with connected(run, placement) as device:
        admission = on_rank_zero(admit)
        steps: int | None = None
        reason: str | None = "the job was killed as it finished"
        if not admission.only_summary_missing:
            steps, reason = _fit(admission, device, pause, started_at)

        def conclude() -> str:
            show(summary := write_summary(admission.run, steps, reason, environment.describe(device)))
            return str(summary["status"])

        return on_rank_zero(conclude)


def _fit(admission: Admission, device: torch.device, pause: PauseRequest, started_at: float) -> tuple[int, str | None]:
    """Returns the steps done, and why the run stopped."""
    run, start = admission.run, find_start(admission.checkpoints)
    if start.checkpoint is None:
        on_rank_zero(lambda: bool(initial_weights(run, device)))  # downloads once, and reports a fault once
    stored = NemoWeights(start.checkpoint, run.shape) if start.checkpoint else None
    on_rank_zero(lambda: ready_folder(run, start))
    on_rank_zero(lambda: build_indices(run))
    if run.config.engine == "nemo":
        from llama31_bench.engine.nemo.fit import fit
    else:
        from llama31_bench.engine.fit import fit  # type: ignore[assignment]

    weights = stored or initial_weights(run, device)
    with ExitStack() as held:
        job = Job(run, device, start, weights, stored, open_sequences(run), admission.data, pause, started_at, held)
        if (trainer := fit(job)) is None:
            return start.step, "a signal came during initialization"
        close_loggers(trainer)
    return trainer.global_step, job.stops.reason

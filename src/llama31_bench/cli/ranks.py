"""Runs a command's work on every rank: alone, on ranks that it starts, or as one of torchrun's or srun's."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from llama31_bench.cli import failures
from llama31_bench.cli.output import quiet_libraries
from llama31_bench.config.run import Run, resolve
from llama31_bench.config.schema import Config
from llama31_bench.engine.launch import launch
from llama31_bench.engine.placement import Placement, fit_cluster
from llama31_bench.engine.signals import PauseRequest, die_with_parent
from llama31_bench.errors import BadInput, Exit, ReportedByRankZero

Work = Callable[[Placement, PauseRequest], int]
_SECONDS_FOR_RANK_ZERO = 3


def resolve_for(placement: Placement | None, load: Callable[[], Config]) -> Run:
    with reported_once(placement):
        return resolve(fit_cluster(load(), placement))


@contextmanager
def reported_once(placement: Placement | None) -> Iterator[None]:
    """For faults that every rank meets: rank 0 alone reports them."""
    try:
        yield
    except BadInput:
        if placement is None or placement.rank == 0:
            raise
        time.sleep(_SECONDS_FOR_RANK_ZERO)  # a launcher ends all ranks when the first one fails
        raise ReportedByRankZero from None


def refuse_lone_process(run: Run) -> None:
    if run.layout.nodes > 1:
        raise BadInput(
            f"cluster.nodes: {run.layout.nodes}, but this is one process; start it with run.sub, srun or torchrun"
        )


def on_every_rank(work: Work, run: Run, placement: Placement | None, pause: PauseRequest) -> int:
    if run.layout.ranks == 1:
        return work(Placement(), pause)
    if placement is None:
        return launch(partial(_as_one_of_many, work), run.layout.ranks, run.device, pause)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    return _as_one_of_many(work, placement, pause)


def _as_one_of_many(work: Work, placement: Placement, pause: PauseRequest | None = None) -> NoReturn:
    """Ends the process outright: an orderly shutdown of its connections can wait for ever on a dead peer."""
    quiet_libraries()
    pause = pause or PauseRequest()
    with pause.listening():
        try:
            status = work(placement, pause)
        except failures.EXPECTED as error:
            status = failures.report(error)
            if isinstance(error, ReportedByRankZero):
                time.sleep(_SECONDS_FOR_RANK_ZERO)
        except Exception:
            print(f"rank {placement.rank}: {traceback.format_exc()}", file=sys.stderr)
            status = Exit.CRASHED
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

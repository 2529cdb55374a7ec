"""Starts the ranks of one node."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from llama31_bench.config.placement import Placement
from llama31_bench.errors import Exit, RankKilled
from llama31_bench.launch.signals import PAUSING, PauseRequest, die_with_parent

_ORDERLY = (Exit.DONE, Exit.NO, Exit.PAUSED)
_SECONDS_TO_REPORT = 1


def launch(rank_main: Callable[[Placement], int], ranks: int, device: str, pause: PauseRequest) -> int:
    """Returns rank 0's exit status. When a rank fails, the others are killed."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Forked ranks share the imports, which take seconds each on a laptop. CUDA does not survive a fork.
    context = multiprocessing.get_context("fork") if device == "cpu" else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="llama31-bench-") as folder:
        placements = [Placement(rank, ranks, rank, 1, f"file://{folder}/rendezvous") for rank in range(ranks)]
        processes: list[BaseProcess] = [context.Process(target=_as_rank, args=(rank_main, p)) for p in placements]
        try:
            _start(processes)
            return _supervise(processes, pause)
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()


def _start(processes: list[BaseProcess]) -> None:
    sys.stdout.flush()
    gc.freeze()  # or a forked rank's first collection would copy every page that the imports filled
    signal.pthread_sigmask(signal.SIG_BLOCK, PAUSING)  # a rank inherits this, until it has its handlers
    try:
        for process in processes:
            process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSING)


def _supervise(processes: list[BaseProcess], pause: PauseRequest) -> int:
    forwarded = False
    while True:
        statuses = [process.exitcode for process in processes]
        if failures := {rank: status for rank, status in enumerate(statuses) if status not in (None, *_ORDERLY)}:
            processes[0].join(_SECONDS_TO_REPORT)
            if killed := [(rank, -status) for rank, status in failures.items() if status and status < 0]:
                raise RankKilled(killed[0][0], signal.Signals(killed[0][1]).name)
            return Exit.BAD_INPUT if Exit.BAD_INPUT in failures.values() else Exit.CRASHED
        if None not in statuses:
            return statuses[0] or 0
        if pause.signal and not forwarded and statuses[0] is None:
            forwarded = True
            os.kill(processes[0].pid or os.getpid(), pause.signal)
        wait([process.sentinel for process, status in zip(processes, statuses, strict=True) if status is None], 0.05)


def _as_rank(rank_main: Callable[[Placement], int], placement: Placement) -> None:
    die_with_parent()
    sys.exit(rank_main(placement))

"""Ends a rank that hangs, while it hangs."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch.distributed as dist

from llama31_bench.callbacks.ranks import global_rank
from llama31_bench.compat.torch import has_collective_under_way
from llama31_bench.config.placement import this_host
from llama31_bench.errors import Exit, RunFailed
from llama31_bench.run_folder.failures import MOST_LINES, Failure, first_failure

_STANDARD_ERROR = 2
_SECONDS_FOR_OTHERS = 2  # to write their stacks, before this rank's exit gets them killed
_MOST_SECONDS_AHEAD = 300
_SECONDS_TO_UNWIND = 5


class StepTimeout(RunFailed):
    pass


class Watchdog:
    """When `feed` is not called within `seconds`: writes all threads' stacks, then raises `StepTimeout` in the main
    thread. If that thread is stuck in native code, as in a collective, the process exits with status 1 instead.

    With `notes`, each rank leaves word there of whether it was waiting for another, which tells the one at fault.
    """

    def __init__(self, seconds: float, stack_dir: Path | None = None, notes: Path | None = None) -> None:
        self._seconds, self._stack_dir, self._notes = seconds, stack_dir, notes
        self._fed, self._deadline, self._grace = time.monotonic(), 0.0, 0.0
        self._began_ns = time.time_ns()
        self._note = Failure(message="SIGUSR2 ended the run")
        self._stopped = threading.Event()
        self._previous_handler: Any = None

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous_handler = signal.signal(signal.SIGUSR2, self._raise)
        self.feed()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def feed(self, extra_seconds: float = 0) -> None:
        self.allow(self._seconds + extra_seconds, "a step", "stop.max_step_seconds")

    def allow(self, seconds: float, what: str, key: str) -> None:
        """As `feed`, for other work than a step. `key` sets its limit."""
        before, self._fed = self._fed, time.monotonic()
        self._deadline, self._allowed = self._fed + seconds, (seconds, what, key)
        ahead = min(self._fed - before, seconds, _MOST_SECONDS_AHEAD) if self._notes else 0  # as another rank may be
        self._grace = _SECONDS_FOR_OTHERS + ahead
        # A timer in C, for native code that is stuck while it holds the GIL and so stops `_watch` too.
        # It prints the stack just before the other ranks give up.
        faulthandler.dump_traceback_later(seconds + self._grace - 0.5, exit=True, file=_STANDARD_ERROR)

    def stop(self) -> None:
        self._stopped.set()
        faulthandler.cancel_dump_traceback_later()
        if self._previous_handler is not None:
            signal.signal(signal.SIGUSR2, self._previous_handler)
            self._previous_handler = None

    def _watch(self) -> None:
        while (remaining := self._deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(remaining, 1)):  # the deadline can also come nearer
                return
        faulthandler.dump_traceback_later(self._grace + 2 * _SECONDS_TO_UNWIND, exit=True, file=_STANDARD_ERROR)
        self._note = self._describe()
        self._write_stacks()
        if self._notes:
            self._note.leave_in(self._notes)
        if self._stopped.wait(self._grace):
            faulthandler.cancel_dump_traceback_later()  # `stop` may have come just before it was set
            return
        if self._previous_handler is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        if not self._stopped.wait(_SECONDS_TO_UNWIND):
            os.write(_STANDARD_ERROR, f"error: {self._message()}\n".encode())
            os._exit(Exit.CRASHED)

    def _write_stacks(self) -> None:
        if self._stack_dir is None:
            faulthandler.dump_traceback(_STANDARD_ERROR)
            return
        self._stack_dir.mkdir(parents=True, exist_ok=True)
        with (self._stack_dir / f"rank_{global_rank()}.txt").open("a") as file:
            print(f"{time.ctime()}: {self._note}", file=file, flush=True)
            faulthandler.dump_traceback(file)

    def _raise(self, *_: Any) -> None:
        raise StepTimeout(self._message())

    def _describe(self) -> Failure:
        seconds, what, key = self._allowed
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        waited = has_collective_under_way(self._began_ns) or ".wait(" in (stack[-1].line or "")
        how = (
            "waited for another rank"
            if waited
            else "did not arrive"
            if dist.is_initialized() and dist.get_world_size() > 1
            else "hung"
        )
        where = f" ({key}); each rank's stack is in {self._stack_dir}" if self._stack_dir else ""
        message = f"{how}: {what} outlasted the limit of {seconds:g} s{where}"
        lines = "".join(stack.format()).splitlines()[-MOST_LINES:]
        return Failure(rank=global_rank(), host=this_host(), cause="hang", message=message, lines=lines, waited=waited)

    def _message(self) -> str:
        """Only rank 0 reads all the notes, of which there may be thousands."""
        if self._notes and self._note.waited and global_rank() == 0:
            return f"{first_failure(self._notes)}\n{self._note}"
        return str(self._note)

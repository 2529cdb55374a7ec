"""Ends a rank that hangs, while it hangs."""

import faulthandler
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from llama31_bench.callbacks.ranks import global_rank
from llama31_bench.errors import Exit, RunFailed

_STANDARD_ERROR = 2
_SECONDS_FOR_OTHERS = 2  # to write their stacks, before this rank's exit gets them killed
_SECONDS_TO_UNWIND = 5


class StepTimeout(RunFailed):
    pass


class Watchdog:
    """When `feed` is not called within `seconds`: writes all threads' stacks, then raises `StepTimeout` in the main
    thread. If that thread is stuck in native code, as in a collective, the process exits with status 1 instead.
    """

    def __init__(self, seconds: float, stack_dir: Path | None = None) -> None:
        self._seconds, self._stack_dir = seconds, stack_dir
        self._deadline = 0.0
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
        self._deadline, self._allowed = time.monotonic() + seconds, (seconds, what, key)
        # A timer in C, for native code that is stuck while it holds the GIL and so stops `_watch` too.
        last_resort = seconds + _SECONDS_FOR_OTHERS + 2 * _SECONDS_TO_UNWIND
        faulthandler.dump_traceback_later(last_resort, exit=True, file=_STANDARD_ERROR)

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
        self._write_stacks()
        if self._stopped.wait(_SECONDS_FOR_OTHERS):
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
            print(f"{time.ctime()} on {os.uname().nodename}: {self._message()}", file=file, flush=True)
            faulthandler.dump_traceback(file)

    def _raise(self, *_: Any) -> None:
        raise StepTimeout(self._message())

    def _message(self) -> str:
        seconds, what, key = self._allowed
        stacks = f" ({key}); each rank's stack is in {self._stack_dir}" if self._stack_dir else ""
        return f"rank {global_rank()}: {what} outlasted the limit of {seconds:g} s{stacks}"

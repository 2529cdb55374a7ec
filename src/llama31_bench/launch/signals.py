"""The signals that ask for a pause."""

import ctypes
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PAUSING = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_SECONDS_OF_ECHO = 2  # one Ctrl-C reaches a rank twice: from the terminal, and from its launcher


class PauseRequest:
    """The handler only takes note; the ranks agree on it at a step boundary. A second Ctrl-C ends the process."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._since = 0.0

    def is_made(self) -> bool:
        return self.signal is not None

    @contextmanager
    def listening(self) -> Iterator["PauseRequest"]:
        previous = {number: signal.signal(number, self._note) for number in PAUSING}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSING)
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if self.signal is None:
            self.signal, self._since = signal.Signals(number), time.monotonic()
        elif number == self.signal == signal.SIGINT and time.monotonic() - self._since > _SECONDS_OF_ECHO:
            os._exit(128 + number)


def die_with_parent() -> None:
    """So that killing a launcher leaves no rank behind."""
    parent = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)

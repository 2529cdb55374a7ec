"""Times training steps of several implementations in alternation, each in a process of its own."""

import json
import math
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

_CHECKED_STEPS = 3  # the first tests the model, and the next two its gradients and updates
_SHORTEST_TURN = 20  # seconds; no contender starts in less


@dataclass
class Entry:
    """One implementation at one setting. `kind` is `ours`, or names a function in peers.py."""

    label: str
    kind: str
    options: dict = field(default_factory=dict)
    python: str = sys.executable
    tolerance: float = 1e-4  # of the loss
    skipped: str = ""  # why it did not run
    failure: str = ""  # why it stopped
    wrong: str = ""  # how its losses disagree
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    start_seconds: float = 0  # to the end of its first step
    peak_gib: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def counts(self) -> bool:
        return bool(self.seconds) and not self.wrong


class Worker:
    """An entry's process. A crash, or silence past a deadline of `time.monotonic`, becomes the entry's failure."""

    def __init__(self, entry: Entry, job: dict) -> None:
        self.entry, self._began, self._steps = entry, time.monotonic(), 0
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._reports: queue.Queue[dict | None] = queue.Queue()
        self._process = subprocess.Popen(
            [entry.python, Path(__file__).with_name("contenders.py"), entry.kind, json.dumps(job | entry.options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,  # so that its compilers end with it
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def step(self, deadline: float, timed: bool = True) -> None:
        entry = self.entry
        if entry.failure or not (report := self._ask(deadline)):
            return
        entry.start_seconds = entry.start_seconds or time.monotonic() - self._began
        entry.peak_gib = max(entry.peak_gib, report["peak_gib"])
        if self._steps == len(entry.losses):  # a later turn repeats the steps of the first
            entry.losses.append(report["loss"])
        self._steps += 1
        if timed:
            entry.seconds.append(report["seconds"])

    def warm_up(self, steps: int, deadline: float) -> None:
        for _ in range(steps):
            self.step(deadline, timed=False)

    def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a stuck GPU driver can hold on to a killed process
                self._process.wait(10)

    def _listen(self) -> None:
        for line in self._process.stdout:
            if line.startswith(b"REPORT "):
                self._reports.put(json.loads(line.removeprefix(b"REPORT ")))
        self._reports.put(None)

    def _ask(self, deadline: float) -> dict | None:
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        try:
            report = self._reports.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            self.close()
            self.entry.failure = f"timed out after {time.monotonic() - self._began:.0f} s"
            return None
        if report is None:
            self.close()
            self._errors.seek(0)
            self.entry.failure = _cause(self._errors.read(), self._process.returncode)
        return report


def _cause(errors: str, status: int | None) -> str:
    named = [line for line in errors.splitlines() if line.startswith("FAILED ")]
    return named[-1].removeprefix("FAILED ")[:200] if named else f"exit status {status}"


def race_together(entries: list[Entry], job: dict, warm_up: int, rounds: int, timeout: float) -> None:
    """All stay in memory and take one step each in every round. `timeout` is for a warm-up, or for one step."""
    with ExitStack() as stack:
        workers = []
        for entry in entries:
            if not entry.skipped:
                _announce(entry)
                workers.append(stack.enter_context(closing(Worker(entry, job))))
                workers[-1].warm_up(warm_up, time.monotonic() + timeout)
        for number in range(rounds):
            for worker in workers[:: -1 if number % 2 else 1]:
                worker.step(time.monotonic() + timeout)


def race_in_turn(
    entries: list[Entry], job: dict, warm_up: int, steps: int, timeout: float, turns: int = 1, end: float = math.inf
) -> None:
    """One in memory at a time, and a new process for each turn, of at most `timeout` seconds. Stops at `end`."""
    took: dict[str, float] = {}
    for entry in entries * turns:
        began = time.monotonic()
        if entry.skipped or entry.failure:
            continue
        if end - began < took.get(entry.label, _SHORTEST_TURN):
            entry.skipped = "" if entry.seconds else "the time budget was spent"
            continue
        _announce(entry)
        deadline = min(began + timeout, end)
        with closing(Worker(entry, job)) as worker:
            worker.warm_up(warm_up, deadline)
            for _ in range(steps):
                worker.step(deadline)
        took[entry.label] = time.monotonic() - began


def _announce(entry: Entry) -> None:
    print(f"  starting {entry.label}", file=sys.stderr, flush=True)


def check_losses(entries: list[Entry]) -> Entry | None:
    """Marks the entries that disagree with the judge, which is the first peer that finished a timed step."""
    for entry in entries:
        if not all(map(math.isfinite, entry.losses)):
            entry.wrong = "its loss is not finite"
    judge = next((entry for entry in entries if entry.kind != "ours" and entry.counts), None)
    for entry in entries if judge else ():
        for step, (own, expected) in enumerate(zip(entry.losses, judge.losses[:_CHECKED_STEPS], strict=False), 1):
            allowed = entry.tolerance * (1 + abs(expected - judge.losses[0]))  # rounding grows with what was learnt
            if abs(own - expected) > allowed and not entry.wrong:
                entry.wrong = f"loss {own:.5f} at step {step}, where {judge.label} has {expected:.5f}"
    return judge

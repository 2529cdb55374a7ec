"""Times training steps of several implementations in alternation, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Entry:
    """One implementation at one setting. `kind` names its function in contenders.py."""

    label: str
    kind: str
    options: dict = field(default_factory=dict)
    python: str = sys.executable
    seconds: list[float] = field(default_factory=list)
    first: dict = field(default_factory=dict)  # its first report: the untrained loss and the start-up time
    last: dict = field(default_factory=dict)
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Worker:
    def __init__(self, entry: Entry, job: dict) -> None:
        self.entry, self.errors = entry, tempfile.TemporaryFile("w+")  # noqa: SIM115
        script = Path(__file__).with_name("contenders.py")
        self.process = subprocess.Popen(
            [entry.python, script, entry.kind, json.dumps(job | entry.options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
        entry.first = self._report()

    def step(self) -> None:
        if not self.entry.failure:
            print(file=self.process.stdin, flush=True)
            if report := self._report():
                self.entry.seconds.append(report["seconds"])
                self.entry.last = report

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def _report(self) -> dict:
        for line in self.process.stdout:
            if line.startswith("REPORT "):
                return json.loads(line.removeprefix("REPORT "))
        self.errors.seek(0)
        self.entry.failure = (self.errors.read().strip() or f"exit status {self.process.wait()}").splitlines()[-1][:150]
        return {}


def race(entries: list[Entry], job: dict, rounds: int, tolerance: float) -> None:
    """The first entry is the judge of correctness: all start from the same weights and tokens."""
    workers = [Worker(entry, job) for entry in entries]
    try:
        for entry in entries[1:]:
            if entry.first and entries[0].first:
                pairs = zip(entry.first["losses"], entries[0].first["losses"], strict=True)
                if not (gap := max(abs(ours - theirs) for ours, theirs in pairs)) <= tolerance:
                    entry.failure = f"its losses are {gap:.2g} from those of {entries[0].label}"
        for number in range(rounds):
            for worker in workers[:: -1 if number % 2 else 1]:
                worker.step()
    finally:
        for worker in workers:
            worker.close()


def speed_ratio(ours: Entry, theirs: Entry) -> float:
    """The median over rounds, in which drift of the machine hits both alike."""
    return statistics.median(other / own for own, other in zip(ours.seconds, theirs.seconds, strict=False))


def show(entries: list[Entry], ours: Entry, tokens: int, flops_per_token: int) -> None:
    print(f"{'':34}{'step, s':>9}{'tokens/s':>10}{'TFLOP/s':>9}{'peak GiB':>10}{'start, s':>10}{'our speed':>11}")
    for entry in entries:
        if entry.failure:
            print(f"{entry.label:34} failed: {entry.failure}")
            continue
        rate = tokens / entry.median
        ratio = "" if ours.failure else f"{speed_ratio(ours, entry):.2f} ×"
        print(
            f"{entry.label:34}{entry.median:9.3f}{rate:10,.0f}{rate * flops_per_token / 1e12:9.4g}"
            f"{entry.last['peak_gib']:10.2f}{entry.first['start_seconds']:10.1f}{ratio:>11}"
        )
    print(flush=True)

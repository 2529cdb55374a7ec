"""Runs of several real processes."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.runs import COMMAND, evaluations, metrics, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


@contextlib.contextmanager
def started(words, command=COMMAND, **options):
    """A `train` in the background, which does not outlive the block."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with Path("output.txt").open("a") as output:
        process = subprocess.Popen(
            [*command, "train", *words], stdout=output, stderr=output, env=environment, **options
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(Path("output.txt").read_text()[-3000:])


def wait_for_step(process, step, folder="run"):
    path = Path(folder, "metrics.jsonl")
    wait_until(lambda: process.poll() is not None or (path.exists() and path.read_text().count("\n") >= step))


def ranks_of(process):
    return sorted(psutil.Process(process.pid).children(recursive=True), key=lambda child: child.pid)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(gone, processes)), seconds=20)


def assert_same_numbers(folder, expected, tolerance):
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        assert metrics(folder, key) == pytest.approx(metrics(expected, key), abs=tolerance, rel=0), key
    logged, reference = (dict(evaluations(Path(path, "mllog.txt"))) for path in (folder, expected))
    assert logged == pytest.approx(reference, abs=tolerance, rel=0)

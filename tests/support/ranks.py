"""Runs of several real processes."""

from pathlib import Path

import psutil
import pytest

from support.runs import evaluations, metrics, wait_until


def wait_for_step(process, step, folder="run"):
    path = Path(folder, "metrics.jsonl")
    wait_until(lambda: process.is_over() or (path.exists() and path.read_text().count("\n") >= step))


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

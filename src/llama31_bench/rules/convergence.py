"""The reference convergence points (RCPs) that `mlperf-logging` ships."""

import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class ConvergencePoint:
    global_batch_size: int
    hyperparameters: dict[str, Any]
    samples: list[int]  # to convergence, one for each reference run


def convergence_points(benchmark: str, ruleset: str) -> list[ConvergencePoint]:
    path = files("mlperf_logging") / "rcp_checker" / f"training_{ruleset}" / f"rcps_{benchmark}.json"
    records = json.loads(path.read_text()).values()
    return [ConvergencePoint(r["BS"], r["Hyperparams"], r["Epochs to converge"]) for r in records]


def nearest_point(benchmark: str, ruleset: str, global_batch_size: int) -> ConvergencePoint:
    """A tie goes to the smaller batch, whose learning rate is the safer one."""
    return min(
        convergence_points(benchmark, ruleset),
        key=lambda point: (abs(point.global_batch_size - global_batch_size), point.global_batch_size),
    )

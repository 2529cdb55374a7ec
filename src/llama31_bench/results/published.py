"""Published speeds to compare with.

`published.csv` has each result's score and the median step time of its logs in mlcommons/training_results_v5.0 and
_v5.1. Its settings are those that its logs print, or else those of its submitter's config.
No H100 result has a single node, so NVIDIA's own figure for one stands beside them.
"""

import csv
import math
from importlib.resources import files
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

CREDIT = "MLPerf results are published by MLCommons. Your runs are unverified, so they are not MLPerf results."


class Published(BaseModel, frozen=True):
    source: str
    submitter: str
    system: str
    benchmark: str
    gpu: str
    devices: int
    precision: str
    global_batch_size: int
    step_seconds: float
    minutes: Annotated[float | None, BeforeValidator(lambda text: text or None)]
    tensor: int
    pipeline: int
    virtual_pipeline: int
    context: int
    micro_batch_size: int
    switches: str  # any of: delayed overlap graph fp8-attention pp-first
    use: Literal["fit", "test"]  # by the planner


def published_results() -> list[Published]:
    table = (files(__package__) / "published.csv").read_text(encoding="utf-8")
    return [Published.model_validate(row) for row in csv.DictReader(table.splitlines())]


def nearest_first(benchmark: str, gpu: str | None, devices: int, precision: str | None) -> list[Published]:
    """By GPU, then by the ratio of the counts, then by precision."""
    return sorted(
        (each for each in published_results() if each.benchmark == benchmark),
        key=lambda each: (each.gpu != gpu, abs(math.log(each.devices / devices)), each.precision != precision),
    )

"""`health/health.json`: what a health check measured, and its verdict."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llama31_bench import atomic
from llama31_bench.errors import BadInput

FORMAT_VERSION = 1
HEALTH = "health"  # the folder, in output_dir or LOGDIR


class Measure(BaseModel):
    title: str
    unit: str
    typical: float
    slowest: float
    least: float | None = None  # that the hardware should reach


class TrainingSteps(BaseModel):
    step_seconds: float
    planned_step_seconds: float | None  # None on CPUs
    tokens_per_second_per_gpu: float
    mfu: float
    peak_memory_gib: float
    steps: int


class HealthRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    passed: bool
    is_complete: bool = False  # False until the training steps are done
    findings: list[str]  # any one fails the check
    notes: list[str] = []
    slow_ranks: list[int]
    exclude: list[str]  # hosts
    measures: dict[str, Measure]  # under the keys that each rank has
    training: TrainingSteps | None = None
    gpu: str | None = None
    settings: dict[str, Any] = {}  # as a run would log them
    ranks: list[dict[str, Any]]  # `rank`, `host`, `device`, its best of each measure, `slow` in which, and `sensors`

    @staticmethod
    def path_in(folder: Path) -> Path:
        return folder / "health.json"

    @classmethod
    def exists_in(cls, folder: Path) -> bool:
        return cls.path_in(folder).is_file()

    @classmethod
    def read(cls, folder: Path) -> "HealthRecord":
        try:
            record = cls.model_validate_json((path := cls.path_in(folder)).read_bytes())
        except ValidationError:
            raise BadInput(f"{path}: not the record of a health check; run `health` again") from None
        if record.format_version > FORMAT_VERSION:
            raise BadInput(f"{path}: has a newer format than this release reads; upgrade llama31-bench")
        return record

    def write(self, folder: Path) -> None:
        atomic.write_text(self.path_in(folder), self.model_dump_json(indent=1) + "\n")

    @property
    def verdict(self) -> str:
        size = f"{len(self.ranks):,} device(s) on {len({rank['host'] for rank in self.ranks}):,} node(s)"
        if self.findings:
            return f"FAILED on {size}, with {len(self.findings):,} finding(s)"
        return f"{'Passed' if self.is_complete else 'Unfinished'} on {size}"

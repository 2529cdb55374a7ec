"""The files of a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama31_bench.errors import BadInput


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log(self) -> Path:
        return self.path / "mllog.txt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def stacks(self) -> Path:
        return self.path / "stacks"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def read_metrics(self) -> list[dict[str, Any]]:
        """Leaves out a last line that a crash cut short, or that is being written."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise BadInput(f"{self.metrics}: a line is not JSON ({error})") from None

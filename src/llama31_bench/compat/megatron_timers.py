"""Takes the place of Megatron's timers, which wait for the device at each start and stop. For Megatron-Core 0.16."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

_PARTS = {
    "forward-compute": "forward_seconds",
    "backward-compute": "backward_seconds",
    "optimizer": "optimizer_seconds",
}


class Timers:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, name: str, **_: Any) -> "_Timer":
        return _Timer(self._marks[name] if name in _PARTS else None, self._on_gpu)

    def take(self) -> dict[str, float]:
        """Waits for the device."""
        torch.cuda.synchronize()
        marks, self._marks = self._marks, defaultdict(list)
        spans = {key: zip(marks[name][0::2], marks[name][1::2], strict=True) for name, key in _PARTS.items()}
        return {
            key: sum(a.elapsed_time(b) / 1e3 if self._on_gpu else b - a for a, b in pairs)
            for key, pairs in spans.items()
        }


@dataclass
class _Timer:
    marks: list[Any] | None
    on_gpu: bool

    def start(self, **_: Any) -> None:
        if self.marks is not None and self.on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        elif self.marks is not None:
            self.marks.append(time.perf_counter())

    stop = start

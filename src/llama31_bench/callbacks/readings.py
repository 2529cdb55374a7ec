"""Brings each step's results from the device, without making the host wait for the step that is under way."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer


class Reading(NamedTuple):
    """But for `seconds`, the same on every rank."""

    step: int
    seconds: float  # from the end of the step before, so that a wait for data counts
    loss: float
    grad_norm: float
    signalled: bool = False  # on any rank

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Readings:
    """A LightningModule has one as `readings`. If they are `late`, a step's are read once the next is under way."""

    def __init__(self, late: bool) -> None:
        self.signalled: Callable[[], bool] = bool  # `StopPolicy` sets it
        self.latest: list[Reading] = []
        self._late = late
        self._sent: deque[tuple[int, torch.Tensor, Any, Any]] = deque()
        self._mark: Any = None

    def mark(self) -> None:
        """The next step's time runs from here, on the device's clock."""
        self._mark = torch.cuda.Event(enable_timing=True)
        self._mark.record()

    def send(self, step: int, results: torch.Tensor) -> None:
        """`results` are a `Reading`'s last three fields."""
        on_host, began = torch.zeros(3, dtype=results.dtype, pin_memory=True), self._mark
        on_host.copy_(results, non_blocking=True)
        self.mark()
        self._sent.append((step, on_host, began, self._mark))
        self.latest = []

    def receive(self, newest_too: bool) -> None:
        """Adds to `latest`."""
        while len(self._sent) > (self._late and not newest_too):
            step, on_host, began, copied = self._sent.popleft()
            copied.synchronize()
            loss, grad_norm, signals = on_host.tolist()
            self.latest.append(Reading(step, began.elapsed_time(copied) / 1e3, loss, grad_norm, signals > 0))


def readings_of(trainer: Trainer) -> Readings | None:
    found = getattr(trainer.lightning_module, "readings", None)
    return found if isinstance(found, Readings) else None

"""Lightning comes as two packages, and each refuses the other's classes. NeMo has used both."""

from typing import Any

import lightning.pytorch as pl
import pytorch_lightning

_twin: Any = pytorch_lightning  # the same methods, whose types mypy would hold against the first package's


class Callback(pl.Callback, _twin.Callback):
    pass


class Logger(pl.loggers.Logger, _twin.loggers.Logger):
    pass

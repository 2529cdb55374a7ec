"""Writes the MLPerf log."""

import errno
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from mlperf_logging.mllog.mllog import MLLogger as OfficialLogger

from llama31_bench.callbacks.ranks import is_rank_zero


class MLLogger:
    """Appends events to `filepath`, on rank 0, and echoes them to standard output.

    As in the MLCommons reference, making one with a path directs the callbacks' events there. Without a path it
    writes where the latest one with a path does, else to `$MLPERF_LOG_FILE`, else to the reference's
    `/mlperf-outputs/mlperf_<benchmark>.log`. The file is not touched before the first event.
    """

    _latest_path: ClassVar[Path | None] = None
    default_benchmark: ClassVar[str] = "llama31_405b"  # `MLPerfCallback` sets it from its settings

    def __init__(
        self, filepath: str | os.PathLike[str] | None = None, default_stack_offset: int = 2, *, echo: bool = True
    ) -> None:
        self._path = None if filepath is None else Path(filepath).absolute()
        self._stack_offset, self._echo = default_stack_offset, echo
        self._held: list[str] | None = None
        MLLogger._latest_path = self._path or MLLogger._latest_path

    @property
    def filepath(self) -> Path:
        default = os.environ.get("MLPERF_LOG_FILE") or f"/mlperf-outputs/mlperf_{self.default_benchmark}.log"
        return self._path or self._latest_path or Path(default)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_path": self.filepath}  # a spawned process would not know the latest path

    def start(self, *args: Any, **event: Any) -> None:
        self._official().start(*args, **event)

    def end(self, *args: Any, **event: Any) -> None:
        self._official().end(*args, **event)

    def event(self, *args: Any, **event: Any) -> None:
        self._official().event(*args, **event)

    def submission_info(self, settings: Mapping[str, Any] | None = None) -> None:
        """Each key comes from `settings`, else from a variable such as `MLPERF_SUBMISSION_ORG`, else a default."""
        defaults = {
            "submission_benchmark": self.default_benchmark,
            "submission_org": "unnamed",
            "submission_division": "closed",
            "submission_status": "onprem",
            "submission_platform": "unnamed",
        }
        values = {key: os.environ.get(f"MLPERF_{key.upper()}") or value for key, value in defaults.items()}
        values |= {key: value for key, value in (settings or {}).items() if key.startswith("submission_")}
        for key, value in values.items():
            self.event(key=key, value=value)

    @contextmanager
    def together(self) -> Iterator[None]:
        """The block's events are one write, so that a crash leaves all of them or none."""
        self._held = []
        try:
            yield
            lines = "".join(self._held)
        finally:
            self._held = None
        self._write(lines)

    def _official(self) -> OfficialLogger:
        return OfficialLogger(_Sink(self), default_stack_offset=self._stack_offset)

    def _write(self, lines: str) -> None:
        """One write, or none: the checker rejects a torn line."""
        if self._held is not None:
            self._held.append(lines)
        elif is_rank_zero():
            self.filepath.parent.mkdir(parents=True, exist_ok=True)
            with self.filepath.open("ab", buffering=0) as log:
                size, block = log.tell(), lines.encode()
                if log.write(block) < len(block):
                    log.truncate(size)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.filepath))
            if self._echo:
                print(lines, end="", flush=True)


class _Sink(logging.Logger):
    """Takes the official library's lines past `logging`'s levels and handlers, which can drop them silently."""

    def __init__(self, owner: MLLogger) -> None:
        super().__init__("mllog")
        self._owner = owner

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        self._owner._write(f"{msg}\n")

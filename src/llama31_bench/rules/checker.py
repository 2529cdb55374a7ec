"""Calls the official compliance checker and returns its findings as data."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlperf_logging.compliance_checker.mlp_compliance import ComplianceChecker
from mlperf_logging.compliance_checker.mlp_parser.ruleset_600 import LogLine


@dataclass(frozen=True)
class Event:
    """One event of an MLPerf log."""

    key: str
    value: Any
    metadata: dict[str, Any]
    time_ms: float = 0.0
    line: int = 0


@dataclass(frozen=True)
class Finding:
    """One complaint of the checker. `rule` is the Python expression that failed, where one did."""

    key: str
    message: str
    rule: str | None = None
    line: int | None = None


def official_findings(events: Iterable[Event], ruleset: str) -> list[Finding]:
    """Empty if the checker accepts these events."""
    lines = [LogLine(e.key, e.time_ms, e.key, {"value": e.value, "metadata": e.metadata}, e.line) for e in events]
    checker = ComplianceChecker("training", ruleset, quiet=True, werror=False)
    with muted_root_logger():
        checker.check_loglines(lines, f"training_{ruleset}/common.yaml")
    messages = [*checker.overwritable.items(), *(("", message) for message in checker.not_overwritable)]
    return [_finding(key, message) for key, message in messages]


@contextmanager
def muted_root_logger() -> Iterator[None]:
    """The official tools log to the root logger, which would also give it a handler for good."""
    root = logging.getLogger()
    handlers, root.handlers = root.handlers, [logging.NullHandler()]
    try:
        yield
    finally:
        root.handlers = handlers


def _finding(key: str, message: str) -> Finding:
    if never := re.match(r"Failed checks for (\w+) : (.*)", message):
        return Finding(never[1], f"no {never[1]} satisfies {never[2].strip()}", never[2].strip())
    if failed := re.search(r"failed in line (\d+):.*?\nfailed test: ([^\n]*)", message, re.DOTALL):
        return Finding(key, f"{key} fails {failed[2].strip()}", failed[2].strip(), int(failed[1]))
    return Finding(key, " ".join(message.split("\ncurrent context")[0].split()))

"""The official verdict on one log, and what the official checker does not look at."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llama31_bench.errors import BadInput
from llama31_bench.results.explain import Failure, explain
from llama31_bench.results.finding import find_all_logs, read_run
from llama31_bench.results.ruleset import misplaced_evaluation, rules_for
from llama31_bench.rules.benchmarks import Benchmark
from llama31_bench.rules.checker import official_findings
from llama31_bench.run_folder.log import Log

_PLACEHOLDER = re.compile(r"unnamed|unknown|none|todo|dummy|reference(_implementation)?|.*placeholder.*", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    log: Log
    rules: Benchmark
    ruleset_reason: str
    failures: list[Failure]
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures


def check(log: Log, ruleset: str | None = None) -> Verdict:
    rules, reason = rules_for(log, ruleset)
    torn = "The official checker rejects the file as it stands."
    failures = [
        Failure("the log", line.number, f"that {line.reason}", "whole events only", note=torn)
        for line in log.broken_lines
    ]
    failures += [explain(finding, log, rules) for finding in official_findings(log.events, rules.ruleset)]
    return Verdict(log, rules, reason, failures, list(_warnings(log, rules)))


def check_all(paths: list[Path], ruleset: str | None) -> tuple[list[Verdict], list[str]]:
    """Also returns why any log could not be read."""
    verdicts, unreadable = [], []
    for path in find_all_logs(paths):
        try:
            verdicts.append(check(read_run(path), ruleset))
        except BadInput as error:
            unreadable += error.problems
    return verdicts, unreadable


def _warnings(log: Log, rules: Benchmark) -> Iterator[str]:
    if log.path.suffix == ".gz":
        yield "the official checker reads no gzip, and would reject this file as it stands; unpack it to submit it"
    if log.status not in (None, "success"):
        yield f"the run ended as {log.status!r}, so it counts as one that did not converge"
    if departures := log.value("rule_departures"):
        yield f"this is no benchmark result: its configuration departs from the rules in {departures}"
    if misplaced := misplaced_evaluation(log, rules):
        found, expected = misplaced
        yield (
            f"evaluations are off the rules' schedule: one falls at {found:,} samples, not {expected:,} "
            "(eval.first, eval.every)"
        )
    if rules.fixes_learning_rate and log.global_batch_size and log.value("submission_division") == "closed":
        rate = rules.learning_rate(log.global_batch_size)
        steps = log.value("opt_learning_rate_warmup_steps")  # NVIDIA's logs have it before it is rounded up
        if isinstance(steps, int | float) and not rate.warmup_steps - 1 < steps <= rate.warmup_steps:
            yield f"the warm-up is {steps} steps, and the rules have {rate.warmup_steps} (optimizer.warmup_steps)"
        if isinstance(end := log.value("opt_end_learning_rate"), int | float) and not math.isclose(end, rate.end):
            yield f"the end learning rate is {end}, and the rules have {rate.end} (optimizer.end_lr)"
    if uncleared := [event for event in log.all("cache_clear") if event.value in (False, 0, "false", "False")]:
        yield f"line {uncleared[0].line}: the caches were not cleared (cache_clear; CLEAR_CACHES, DROPCACHE_CMD)"
    for part in ("org", "platform"):
        if (value := log.value(f"submission_{part}")) and _PLACEHOLDER.fullmatch(str(value)):
            yield f"submission_{part} is the placeholder {value!r} (submission.{part})"
    if log.first("seed") is None:
        yield "no seed is logged, which the package checker requires"

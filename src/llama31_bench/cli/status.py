"""`status`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from llama31_bench.cli.arguments import Json
from llama31_bench.cli.health import show_findings
from llama31_bench.cli.output import figure, say_json, say_list, say_table
from llama31_bench.console import say
from llama31_bench.results.status import Status, status_of

_STYLES = {"success": "bold green", "running": "bold", "paused": "bold yellow"}


def status(
    path: Annotated[Path, typer.Argument(help="A run folder, a job's LOGDIR, or a health check's folder.")],
    as_json: Json = False,
) -> None:
    """Show what a run or a job is doing, or why it ended."""
    found = status_of(path)
    say_json(asdict(found)) if as_json else show_status(found)


def show_status(found: Status) -> None:
    say(f"{found.name}: {found.state} ({found.reason})", _STYLES.get(found.state, "bold red"))
    ago = "" if found.seconds_since_step is None else f", {found.seconds_since_step:,.0f} s ago"
    rows = {
        "Step": found.step and f"{found.step:,}{ago}",
        "Loss": found.step and figure(found.loss, ".4f"),
        "Log-perplexity": found.eval_loss and f"{found.eval_loss:.5f} at the last evaluation",
        "Speed": found.step_seconds
        and f"{found.step_seconds:,.3f} s a step, {figure(found.tokens_per_second_per_gpu)} tokens/s for each device",
        "Time left": found.minutes_left is not None and f"an estimated {found.minutes_left:,.1f} minutes",
        "Restarts": (found.step or found.restarts)
        and f"{found.restarts}, which lost {found.minutes_lost:,.1f} minutes",
    }
    if shown := [(name, text) for name, text in rows.items() if text]:
        say_table(shown)
    if len(found.runs) > 1:
        say()
        table = [(run.name, run.state, f"{run.step:,}", figure(run.eval_loss, ".5f"), run.reason) for run in found.runs]
        say_table(table, ("run", "state", "step", "log-perplexity", "reason"))
    say_list("Earlier attempts that failed:", found.failed_attempts, "yellow")
    show_findings(found.findings, found.exclude)
    if found.failure and found.failure.lines:
        say("Its last lines:", "yellow")
        say("\n".join(f"  {line}" for line in found.failure.lines))
    say_list("Also in this folder:", found.others)

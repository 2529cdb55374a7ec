"""`train`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import typer

from llama31_bench.cli.arguments import Words, config_from
from llama31_bench.cli.output import say, say_list
from llama31_bench.cli.plan import show_plan
from llama31_bench.cli.ranks import on_every_rank, refuse_lone_process, resolve_for
from llama31_bench.config.run import Run
from llama31_bench.engine.admission import admit
from llama31_bench.engine.placement import Placement, launched_as
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.errors import Exit
from llama31_bench.planning.plan import make_plan
from llama31_bench.planning.problems import refuse_hopeless_closed_run

_EXITS = {"success": Exit.DONE, "aborted": Exit.NO, "paused": Exit.PAUSED}


def train(words: Words = None) -> None:
    """Train to the target. Run the same command again to resume."""
    started_at, placement = time.time(), launched_as()
    with PauseRequest().listening() as pause, ExitStack() as held:
        run = resolve_for(placement, partial(config_from, words), partial(_show_and_judge, placement))
        # A launcher's ranks must first connect, so that all hear of a refusal. Alone, it can come at once.
        admission = partial(admit, run, held)
        if placement is None:
            refuse_lone_process(run)
            admission = partial(copy, admission())

        from llama31_bench.engine.train import train as train_rank

        raise typer.Exit(
            on_every_rank(partial(_work, partial(train_rank, run, admission), run, started_at), run, placement, pause)
        )


def _show_and_judge(placement: Placement | None, run: Run) -> None:
    if placement is None or placement.rank == 0:
        show_plan(run, make_plan(run))
    refuse_hopeless_closed_run(run)


def _work(
    train_rank: Callable[..., str], run: Run, started_at: float, placement: Placement, pause: PauseRequest
) -> int:
    return _EXITS[train_rank(placement, pause, started_at, partial(show_verdict, run))]


def show_verdict(run: Run, summary: dict[str, Any]) -> None:
    progress = f"{summary['steps']:,} steps, {summary['samples']:,} samples"
    say()
    if summary["status"] == "paused":
        say(f"Paused after {progress}: {summary['reason']}. Run the same command to go on.", "bold yellow")
        return
    loss = "" if summary["eval_loss"] is None else f", log-perplexity {summary['eval_loss']:.5f}"
    if summary["status"] == "success":
        say(f"Target reached. Time to train: {summary['minutes']:.2f} minutes ({progress}{loss})", "bold green")
    else:
        say(f"Aborted after {summary['minutes']:.2f} minutes ({progress}{loss}): {summary['reason']}", "bold red")
    checker = f"Official checker, ruleset {summary['ruleset']}, {summary['division']} division:"
    if summary["checker"]["passed"]:
        say(f"{checker} passed", "green")
    say_list(f"{checker} failed", summary["checker"]["findings"], "yellow")
    if run.departures:
        keys = ", ".join(departure.key for departure in run.departures)
        say(f"This is no benchmark result. Its configuration departs from the rules in {keys}.", "yellow")
    say(f"Run folder: {run.output_dir}")

"""`train`."""

import time
from typing import Any

import typer

from llama31_bench.cli.arguments import Words, config_from
from llama31_bench.cli.output import say, say_list
from llama31_bench.cli.plan import show_plan
from llama31_bench.config.run import Run, resolve
from llama31_bench.engine.folder import locked, refuse_finished, with_seed
from llama31_bench.engine.loggers import check_loggers
from llama31_bench.engine.placement import Placement
from llama31_bench.errors import Exit
from llama31_bench.planning.plan import make_plan
from llama31_bench.planning.problems import refuse_hopeless_closed_run
from llama31_bench.results.folder import RunFolder


def train(words: Words = None) -> None:
    """Train to the target. Run the same command again to resume."""
    from llama31_bench.data.sources import check_data

    started_at = time.time()
    run = resolve(config_from(words))
    show_plan(run, make_plan(run))
    refuse_hopeless_closed_run(run)
    check_loggers(run)
    check_data(run)
    with locked(RunFolder(run.output_dir)):
        refuse_finished(RunFolder(run.output_dir))
        from llama31_bench.engine.train import train as train_rank

        summary = train_rank(with_seed(run), Placement(), started_at)
    show_verdict(run, summary)
    raise typer.Exit(Exit.DONE if summary["status"] == "success" else Exit.NO)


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

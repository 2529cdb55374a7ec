"""`job`: the steps that `run.sub` runs, inside the container if there is one."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import typer

from llama31_bench.cli import failures
from llama31_bench.cli.output import say, say_list, say_table, warn
from llama31_bench.cli.ranks import Work, on_every_rank
from llama31_bench.cli.train import training_work
from llama31_bench.config.run import Run
from llama31_bench.engine.libraries import set_gpu_variables
from llama31_bench.engine.placement import Placement, launched_as
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.errors import BadInput, Exit
from llama31_bench.job import steps
from llama31_bench.job.ledger import Ledger
from llama31_bench.job.settings import Job, current_job
from llama31_bench.results.folder import RunFolder

app = typer.Typer(help="The steps of run.sub; not for direct use.", rich_markup_mode=None)
Words = Annotated[list[str] | None, typer.Argument()]


@app.command()
def check(words: Words = None) -> None:
    """Prints the devices on each node."""
    with PauseRequest().listening():  # a signal for the ranks may reach this step instead
        job = current_job(words or [])
        run = steps.begin(job)
        for note in job.reference.notes:
            warn(note)
        print(run.layout.devices_per_node)


@app.command(name="next")
def next_action(words: Words = None, time_is_up: int = 0) -> None:
    with PauseRequest().listening():
        print(steps.advance(current_job(words or []), bool(time_is_up)))


@app.command()
def probe(words: Words = None) -> None:
    def work(job: Job, run: Run, placement: Placement, pause: PauseRequest) -> int:
        set_gpu_variables(run)
        from llama31_bench.job.probe import probe as probe_nodes

        for warning in probe_nodes(run, placement, job.nodes, run.output_dir / "nodes.json"):
            warn(warning)
        return Exit.DONE

    _on_the_current_run(words, lambda job, run, held: partial(work, job, run))


@app.command()
def train(words: Words = None) -> None:
    started_at = time.time()
    _on_the_current_run(
        words, lambda job, run, held: training_work(run, launched_as() or Placement(), held, started_at)
    )


def _on_the_current_run(words: list[str] | None, make_work: Callable[[Job, Run, ExitStack], Work]) -> None:
    """A pause or a missed target exits 0, or srun would kill the ranks that are still finishing."""

    def recorded(placement: Placement, pause: PauseRequest) -> int:
        try:
            make_work(job, run, held)(placement, pause)
        except (BadInput, OSError) as error:
            if failures.is_bad_input(error):
                job.refusal.write_text(str(error))
            raise
        return Exit.DONE

    with PauseRequest().listening() as pause, ExitStack() as held:
        job = current_job(words or [])
        run = steps.current_run(job)
        raise typer.Exit(on_every_rank(recorded, run, launched_as(), pause))


@app.command()
def finish(words: Words = None) -> None:
    job = current_job(words or [])
    ledger = Ledger.read(job.folder)
    experiments, rows, good = ledger.experiments[: job.reference.experiments], [], 0
    for number, experiment in enumerate(experiments):
        row: list[object] = [number, experiment.seed, experiment.outcome or "not started"]
        if experiment.is_finished:
            summary = json.loads(RunFolder(job.run_folder(number)).summary.read_text())
            passed = summary["checker"]["passed"]
            row += [f"{summary['minutes']:.2f}", f"{summary['samples']:,}", "passed" if passed else "failed"]
            good += summary["status"] == "success" and (passed or summary["division"] == "open")
        rows.append(row + [""] * (6 - len(row)))
    say(f"\nResults in {job.folder}", "bold")
    say_table(rows, ("run", "seed", "status", "minutes", "samples", "official checker"))
    failed = [
        f"run {number}: {attempt.outcome} after step {attempt.steps}, "
        f"{(attempt.ended or 0) - attempt.started:.0f} s into the attempt, in job {attempt.job}"
        for number, experiment in enumerate(experiments)
        for attempt in experiment.attempts
        if attempt.outcome in ("crashed", "interrupted", "refused")
    ]
    say_list("Failed attempts:", failed, "yellow")
    say_list(
        "Time in the queue (a paused run's clock runs on through it):",
        [f"job {start.job}, start {n + 1}: {start.queued_seconds:.0f} s" for n, start in enumerate(ledger.starts)],
    )
    say(f"`llama31-bench score` on {job.folder} gives the official score.")
    if ledger.failure:
        say(f"error: the job gave up: {ledger.failure}", "red", stderr=True)
        raise typer.Exit(Exit.BAD_INPUT if any(e.outcome == "refused" for e in experiments) else Exit.CRASHED)
    raise typer.Exit(Exit.DONE if good == len(experiments) else Exit.NO)

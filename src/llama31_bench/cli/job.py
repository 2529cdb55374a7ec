"""`job`: the steps that `run.sub` and `run_with_docker.sh` run, inside the container if there is one."""

from typing import Annotated

import typer

from llama31_bench.cli.plan import show_start
from llama31_bench.cli.train import show_job, show_verdict
from llama31_bench.console import warn
from llama31_bench.launch import attempt, experiments
from llama31_bench.launch.job import job_from_variables
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.launch.training import Training

app = typer.Typer(help="The steps of run.sub; not for direct use.", rich_markup_mode=None)
Words = Annotated[list[str] | None, typer.Argument()]


@app.callback()
def listen(context: typer.Context) -> None:
    context.obj = context.with_resource(PauseRequest().listening())  # a signal for the ranks may reach any step


@app.command()
def check(words: Words = None) -> None:
    """Prints the devices on each node."""
    job = job_from_variables(words or [])
    run = experiments.begin(job)
    for note in job.reference.notes:
        warn(note)
    print(run.layout.devices_per_node)


@app.command(name="next")
def next_action(context: typer.Context, words: Words = None, time_is_up: int = 0) -> None:
    """Prints start, resume, requeue or finish."""
    print(experiments.advance(job_from_variables(words or []), bool(time_is_up) or context.obj.is_made()))


@app.command()
def probe(context: typer.Context, words: Words = None) -> None:
    raise typer.Exit(attempt.probe(job_from_variables(words or []), context.obj))


@app.command()
def train(context: typer.Context, words: Words = None) -> None:
    raise typer.Exit(attempt.train(job_from_variables(words or []), Training(show_start, show_verdict), context.obj))


@app.command()
def finish(words: Words = None) -> None:
    raise typer.Exit(show_job(job_from_variables(words or [])))

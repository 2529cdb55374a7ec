"""`job`: the steps that `run.sub` and `run_with_docker.sh` run, inside the container if there is one."""

import os
from pathlib import Path
from typing import Annotated

import typer

from llama31_bench.cli.health import show_health
from llama31_bench.cli.plan import show_start
from llama31_bench.cli.status import show_status
from llama31_bench.cli.train import show_job, show_verdict
from llama31_bench.config.kernels import check_installed
from llama31_bench.config.run import resolve
from llama31_bench.console import warn
from llama31_bench.errors import Exit
from llama31_bench.launch import attempt, experiments, health
from llama31_bench.launch.job import job_from_variables
from llama31_bench.launch.ranks import speaks
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.launch.training import Training
from llama31_bench.results.status import health_status
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.health_record import HEALTH, HealthRecord
from llama31_bench.run_folder.heartbeat import beating

app = typer.Typer(help="The steps of run.sub; not for direct use.", rich_markup_mode=None)
Words = Annotated[list[str] | None, typer.Argument()]


@app.callback()
def listen(context: typer.Context) -> None:
    context.obj = context.with_resource(PauseRequest().listening())  # a signal for the ranks may reach any step
    if (folder := os.environ.get("LOGDIR")) and speaks():
        context.with_resource(beating(RunFolder(Path(folder)).heartbeat))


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


@app.command(name="health-check")
def health_check(words: Words = None) -> None:
    """Prints the devices on each node."""
    job = job_from_variables(words or [])
    health.refuse_nemo(run := resolve(job.config()))
    check_installed(run.kernels)
    health.set_aside(job.folder / HEALTH)
    job.refusal.unlink(missing_ok=True)
    print(run.layout.devices_per_node)


@app.command(name="health")
def measure_health(context: typer.Context, words: Words = None) -> None:
    raise typer.Exit(attempt.measure_health(job_from_variables(words or []), context.obj))


@app.command(name="health-verdict")
def health_verdict(words: Words = None) -> None:
    job = job_from_variables(words or [])
    if job.refusal.exists():
        raise typer.Exit(Exit.BAD_INPUT)  # a rank has said why
    folder = job.folder / HEALTH
    if HealthRecord.exists_in(folder) and HealthRecord.read(folder).is_complete:
        raise typer.Exit(show_health(folder))
    show_status(health_status(RunFolder(folder), is_live=False))
    raise typer.Exit(Exit.CRASHED)

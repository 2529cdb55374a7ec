"""`train`."""

import shlex
from functools import partial
from typing import Any

import typer

from llama31_bench.cli.arguments import Words
from llama31_bench.cli.output import say_list, say_table
from llama31_bench.cli.plan import show_plan, show_start
from llama31_bench.config.kernels import EMULATED
from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.reference import from_flags
from llama31_bench.config.run import Run
from llama31_bench.console import say, warn
from llama31_bench.errors import Exit
from llama31_bench.launch import experiments
from llama31_bench.launch.job import Job
from llama31_bench.launch.ranks import resolve_here, speaks
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.launch.training import Training
from llama31_bench.run_folder.folder import RunFolder


def train(words: Words = None) -> None:
    """Train to the target. Run the same command again to resume.

    Also takes the flags of the MLCommons reference's pretrain_llama31.py, such as --size, --gbs and --dryrun.
    """
    training = Training(show_start, show_verdict)
    reference, rest = from_flags(words or [])
    source, overrides = split_arguments(rest, reference.base_config or "demo")
    overrides += [*reference.overrides, *(f"seed={seed}" for seed in reference.seeds[:1])]
    for note in reference.notes if speaks() else ():
        warn(note)
    with PauseRequest().listening() as pause:
        run = resolve_here(partial(load_config, source, overrides))
        if "--dryrun" in reference.given:
            show_plan(run)
        elif reference.experiments == 1:
            raise typer.Exit(training.launch(run, pause))
        else:
            job = Job(run.output_dir, source, overrides, reference)
            raise typer.Exit(show_job(job) if experiments.run_in_turn(job, training, pause) else Exit.PAUSED)


def show_verdict(run: Run, summary: dict[str, Any]) -> None:
    progress = f"{summary['steps']:,} steps, {summary['samples']:,} samples"
    say()
    if summary["status"] == "paused":
        say(f"Paused after {progress}: {summary['reason']}. Run the same command to go on.", "bold yellow")
        return
    _show_checker(run, summary)
    loss = "" if summary["eval_loss"] is None else f", log-perplexity {summary['eval_loss']:.5f}"
    if summary["status"] == "success":
        say(f"Target reached. Time to train: {summary['minutes']:.2f} minutes ({progress}{loss})", "bold green")
    else:
        say(f"Aborted after {summary['minutes']:.2f} minutes ({progress}{loss}): {summary['reason']}", "bold red")
    say(f"Report: {RunFolder(run.output_dir).report}")
    if run.device == "cpu":
        say("Next, plan the real benchmark: llama31-bench init my-cluster --benchmark llama31_8b --nodes 8 --gpu h100")
    else:
        say(f"Next: llama31-bench compare {shlex.quote(str(run.output_dir))}")


def _show_checker(run: Run, summary: dict[str, Any]) -> None:
    checker = f"Official checker, ruleset {summary['ruleset']}, {summary['division']} division:"
    if summary["checker"]["passed"]:
        say(f"{checker} passed", "green")
    elif not run.is_other_model:
        say_list(f"{checker} failed", summary["checker"]["findings"], "yellow")
    if run.is_other_model:
        why = "" if summary["checker"]["passed"] else " Official checkers reject its log, and `check` says why."
        say(f"A trial is no benchmark result.{why}")
    elif run.departures:
        keys = ", ".join(departure.key for departure in run.departures)
        say(f"This is no benchmark result. Its configuration departs from the rules in {keys}.", "yellow")
    if run.kernels.emulated:
        say(EMULATED, "yellow")


def show_job(job: Job) -> Exit:
    record, rows = job.read_record(), []
    for number, experiment in enumerate(record.experiments[: job.reference.experiments]):
        row: list[object] = [number, experiment.seed, experiment.outcome or "not started"]
        if experiment.is_finished:
            verdict = job.verdict(number)
            row += [f"{verdict.log.minutes:.2f}", f"{verdict.log.samples:,}", "passed" if verdict.passed else "failed"]
        rows.append(row + [""] * (6 - len(row)))
    say(f"\nResults in {job.folder}", "bold")
    say_table(rows, ("run", "seed", "status", "minutes", "samples", "official checker"))
    failed = [
        f"run {number}: {attempt.outcome} after step {attempt.steps}, "
        f"{(attempt.ended or 0) - attempt.started:.0f} s into the attempt, in job {attempt.job}"
        + (f": {attempt.failure}" if attempt.failure else "")
        for number, experiment in enumerate(record.experiments)
        for attempt in experiment.attempts
        if attempt.outcome in ("crashed", "interrupted", "refused")
    ]
    say_list("Failed attempts:", failed, "yellow")
    queued = [f"job {start.job}, start {n + 1}: {start.queued_seconds:.0f} s" for n, start in enumerate(record.starts)]
    say_list("Time in the queue (a paused run's clock runs on through it):", queued if job.nodes else [])
    say(f"`llama31-bench score` on {job.folder} gives the official score.")
    if record.failure:
        say(f"error: the job gave up: {record.failure}", "red", stderr=True)
    return experiments.job_status(job)

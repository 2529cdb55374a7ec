"""The one experiment loop: `begin`, then `advance` and an attempt in turn until `advance` says otherwise.

`run_in_turn` does that in this process. `run.sub` and `run_with_docker.sh` call the same steps as `llama31-bench job`,
since only a shell outside the container can start one or drop the page cache.
"""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from llama31_bench import atomic
from llama31_bench.config.loading import load_config
from llama31_bench.config.run import Run
from llama31_bench.engine.preflight import check_inputs, open_run
from llama31_bench.errors import BadInput, Exit
from llama31_bench.launch import attempt
from llama31_bench.launch.job import Job
from llama31_bench.launch.placement import launched_as
from llama31_bench.launch.ranks import exit_status
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.launch.training import Training, index
from llama31_bench.results.finding import run_folder_of
from llama31_bench.run_folder.changes import refuse_changes
from llama31_bench.run_folder.failures import drop_notes, first_failure
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.job_record import Attempt, Experiment, JobRecord, JobStart, Outcome, launcher_output
from llama31_bench.run_folder.resume import draw_seed

Action = Literal["start", "resume", "requeue", "finish"]  # without Slurm, the user requeues: by the same command
_FRUITLESS_STARTS = 3


def run_in_turn(job: Job, training: Training, pause: PauseRequest) -> bool:
    """False if it was paused."""
    if launched_as():
        raise BadInput("--num_exps: under a launcher, one command is one run; run.sub takes NEXP")
    check_inputs(job.run(0))  # before the lock makes a folder
    with RunFolder(job.folder).locked():
        begin(job)
        while (action := advance(job, pause.is_made())) in ("start", "resume"):
            exit_status(partial(attempt.train, job, replace(training, started_at=time.time()), pause), "rank 0")
    return action == "finish"


def begin(job: Job) -> Run:
    """Refuses whatever can be refused before any experiment, and gives each experiment its seed."""
    run, record = job.run(0), job.read_record()
    _ = job.reference.max_retries
    check_inputs(run)
    foreign = [] if record.experiments else [p for p in job.folder.glob("result_*.txt") if not run_folder_of(p)]
    if foreign:
        raise BadInput(f"LOGDIR: {foreign[0]} is from another job, and would be overwritten; choose another LOGDIR")
    _close_attempt(job, record, unexplained="interrupted")
    job.refusal.unlink(missing_ok=True)
    for number in range(max(len(record.experiments), job.reference.experiments)):
        _match_folder(job, record, number)
        _assign_seed(job, record, number, run.seed)
    submitted, started = [*map(float, os.environ["JOB_QUEUED"].split())] if job.nodes else [time.time()] * 2
    queued = max(started - submitted, 0)
    record.starts.append(JobStart(job=job.id, started=started, queued_seconds=queued, progress=record.progress))
    record.failure = None
    record.write(job.folder)
    return run


def advance(job: Job, time_is_up: bool) -> Action:
    """Records the last attempt, and says what comes next."""
    record = job.read_record()
    outcome = _close_attempt(job, record, unexplained="interrupted" if time_is_up else "crashed")
    waiting = [number for number in range(job.reference.experiments) if not record.experiments[number].is_finished]
    action: Action = "finish"
    if waiting and not record.failure:
        attempts = record.experiments[waiting[0]].attempts
        crashes = sum(each.outcome == "crashed" and each.job == job.id for each in attempts)
        stalled = [start for start in record.starts if start.job == job.id and start.progress == record.progress]
        if crashes > job.reference.max_retries:
            record.failure = f"experiment {waiting[0]} crashed {crashes} time(s), and MAX_RETRIES is {crashes - 1}"
        elif not (time_is_up or outcome == "paused"):
            action = _open_attempt(job, record, waiting[0])
        elif len(stalled) < _FRUITLESS_STARTS:
            action = "requeue"
        else:
            record.failure = f"{len(stalled)} starts in a row ran out of time before a step; raise sbatch's --time"
    record.write(job.folder)
    return action


def job_status(job: Job) -> Exit:
    """Done if every run reached its target and, in the closed division, passed the checker."""
    record = job.read_record()
    if record.failure:
        return Exit.BAD_INPUT if any(each.outcome == "refused" for each in record.experiments) else Exit.CRASHED
    verdicts = map(job.verdict, range(job.reference.experiments))
    good = [v.log.status == "success" and (v.passed or v.log.value("submission_division") == "open") for v in verdicts]
    return Exit.DONE if all(good) else Exit.NO


def _match_folder(job: Job, record: JobRecord, number: int) -> None:
    """A run that was deleted is done again. One with no record is taken over: in format 1, only `run.sub` kept one."""
    if number == len(record.experiments):
        taken = [*job.reference.seeds, *(each.seed for each in record.experiments)]
        record.experiments.append(Experiment(seed=draw_seed(taken)))
    experiment, config = record.experiments[number], job.run_folder(number).config
    if experiment.is_finished and not job.result(number).exists():
        experiment.attempts = []
    if not experiment.attempts and config.exists():
        experiment.seed, experiment.attempts = load_config(config).seed or 0, [Attempt(job=job.id, started=time.time())]
        _close_attempt(job, record, unexplained="interrupted")


def _assign_seed(job: Job, record: JobRecord, number: int, configured: int | None) -> None:
    """SEEDS, or else the config's seed, go to the first experiments. Each other one keeps the seed that it drew."""
    experiment, folder = record.experiments[number], job.run_folder(number)
    has_begun = folder.config.exists() and (experiment.is_finished or folder.saved_checkpoints())
    given = job.reference.seeds or ([] if configured is None or has_begun else [configured])
    experiment.seed = given[number] if number < len(given) else experiment.seed
    if has_begun:
        refuse_changes(job.run(number, experiment.seed), load_config(folder.config).model_dump())


def _open_attempt(job: Job, record: JobRecord, number: int) -> Action:
    experiment, folder = record.experiments[number], job.run_folder(number)
    experiment.attempts.append(Attempt(job=job.id, started=time.time()))
    drop_notes(folder.ranks)
    if folder.state() == "paused":
        folder.summary.unlink()  # or a crash of this attempt would pass for a pause
    if folder.saved_checkpoints():
        return "resume"
    if job.nodes:  # `probe` looks for the indices on each of them
        with suppress(BadInput), job.noting_refusal(), ExitStack() as held:
            index(open_run(job.run(number, experiment.seed), held).run)
    if job.refusal.exists():
        _close_attempt(job, record, unexplained="refused")
        return "finish"
    return "start"


def _close_attempt(job: Job, record: JobRecord, unexplained: Outcome) -> Outcome | None:
    """`unexplained` is the outcome if the attempt left neither a summary nor a refusal."""
    if (number := record.current) is None:
        return None
    last, folder = record.experiments[number].attempts[-1], job.run_folder(number)
    state = folder.state()
    last.ended, last.outcome = time.time(), unexplained if state in ("stopped", "unfinished") else state
    last.steps = max((line["step"] for line in folder.read_metrics()), default=0)
    if job.refusal.exists():
        last.outcome, record.failure = "refused", job.refusal.read_text()
        job.refusal.unlink()
    if last.outcome in ("crashed", "interrupted"):
        last.failure = first_failure(folder.ranks, launcher_output(job.folder, since=last.started))
    if last.outcome in ("success", "aborted"):
        with atomic.staged(job.result(number)) as result:
            result.write_bytes(folder.log.read_bytes())
    return last.outcome

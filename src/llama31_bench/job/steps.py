"""What a job does first, and what it does after each attempt."""

import json
import os
import secrets
import time
from contextlib import ExitStack

from llama31_bench import atomic
from llama31_bench.checkpoint import catalog
from llama31_bench.compat.libraries import hide_gpu_libraries
from llama31_bench.config.loading import load_config
from llama31_bench.config.run import Run, resolve
from llama31_bench.engine.admission import admit, check_inputs, refuse_changes
from llama31_bench.errors import BadInput
from llama31_bench.job.ledger import Attempt, Experiment, Ledger, Outcome, Start
from llama31_bench.job.settings import Job
from llama31_bench.results.folder import RunFolder

_FRUITLESS_STARTS = 3


def begin(job: Job) -> Run:
    """Refuses whatever can be refused before any experiment, and gives each experiment its seed."""
    run, ledger = resolve(job.config(0)), Ledger.read(job.folder)
    _ = job.reference.max_retries
    check_inputs(run)
    if not ledger.experiments and (taken := next(job.folder.glob("result_*.txt"), None)):
        raise BadInput(f"LOGDIR: {taken} is from another job, and would be overwritten; choose another LOGDIR")

    given = job.reference.seeds or ([] if run.seed is None else [run.seed])
    for number, experiment in enumerate(ledger.experiments):
        if (stored := RunFolder(job.run_folder(number))).config.exists() and (
            experiment.is_finished or _checkpointed(job, number)
        ):
            seed = given[number] if number < len(given) else experiment.seed
            refuse_changes(resolve(job.config(number, seed)), load_config(stored.config).model_dump())
        elif number < len(given):
            experiment.seed = given[number]
    while (number := len(ledger.experiments)) < job.reference.experiments:
        ledger.experiments.append(Experiment(seed=given[number] if number < len(given) else _fresh_seed(ledger, given)))

    _close_attempt(job, ledger, unexplained="interrupted")
    submitted, started = map(float, os.environ["JOB_QUEUED"].split())
    queued = max(started - submitted, 0)
    ledger.starts.append(Start(job=job.id, started=started, queued_seconds=queued, progress=ledger.progress))
    ledger.failure = None
    ledger.write(job.folder)
    return run


def advance(job: Job, time_is_up: bool) -> str:
    """Records the last attempt, and returns what `run.sub` does next: start, resume, requeue or finish."""
    ledger = Ledger.read(job.folder)
    outcome = _close_attempt(job, ledger, unexplained="interrupted" if time_is_up else "crashed")
    waiting = [number for number in range(job.reference.experiments) if not ledger.experiments[number].is_finished]
    action = "finish"
    if waiting and not ledger.failure:
        attempts = ledger.experiments[waiting[0]].attempts
        crashes = sum(attempt.outcome == "crashed" and attempt.job == job.id for attempt in attempts)
        stalled = [start for start in ledger.starts if start.job == job.id and start.progress == ledger.progress]
        if crashes > job.reference.max_retries:
            ledger.failure = f"experiment {waiting[0]} crashed {crashes} time(s), and MAX_RETRIES is {crashes - 1}"
        elif not (time_is_up or outcome == "paused"):
            action = _open_attempt(job, ledger, waiting[0])
        elif len(stalled) < _FRUITLESS_STARTS:
            action = "requeue"
        else:
            ledger.failure = f"{len(stalled)} starts in a row ran out of time before a step; raise sbatch's --time"
    ledger.write(job.folder)
    return action


def current_run(job: Job) -> Run:
    ledger = Ledger.read(job.folder)
    assert ledger.current is not None
    return resolve(job.config(ledger.current, ledger.experiments[ledger.current].seed))


def _open_attempt(job: Job, ledger: Ledger, number: int) -> str:
    experiment, folder = ledger.experiments[number], RunFolder(job.run_folder(number))
    experiment.attempts.append(Attempt(job=job.id, started=time.time()))
    run = resolve(job.config(number, experiment.seed))
    if _status(folder) == "paused":
        folder.summary.unlink()  # or a crash of this attempt would pass for a pause
    if _checkpointed(job, number):
        return "resume"
    try:
        with ExitStack() as held:
            admit(run, held)
            hide_gpu_libraries()
            from llama31_bench.data.module import build_indices

            build_indices(run)
    except BadInput as error:
        job.refusal.write_text(str(error))
        _close_attempt(job, ledger, unexplained="refused")
        return "finish"
    return "start"


def _close_attempt(job: Job, ledger: Ledger, unexplained: Outcome) -> Outcome | None:
    """`unexplained` is the outcome if the attempt left neither a summary nor a refusal."""
    if (number := ledger.current) is None:
        return None
    attempt, folder = ledger.experiments[number].attempts[-1], RunFolder(job.run_folder(number))
    attempt.ended, attempt.outcome = time.time(), _status(folder) or unexplained
    attempt.steps = max((line["step"] for line in folder.read_metrics()), default=0)
    if job.refusal.exists():
        attempt.outcome, ledger.failure = "refused", job.refusal.read_text()
        job.refusal.unlink()
    if attempt.outcome in ("success", "aborted"):
        atomic.write_text(job.folder / f"result_{number}.txt", folder.log.read_text())
    return attempt.outcome


def _status(folder: RunFolder) -> Outcome | None:
    status: Outcome | None = json.loads(folder.summary.read_text())["status"] if folder.summary.exists() else None
    return status


def _checkpointed(job: Job, number: int) -> bool:
    return bool(catalog.newest_first(RunFolder(job.run_folder(number)).checkpoints))


def _fresh_seed(ledger: Ledger, reserved: list[int]) -> int:
    taken = {*reserved, *(experiment.seed for experiment in ledger.experiments)}
    return next(seed for seed in iter(lambda: secrets.randbits(31), None) if seed not in taken)

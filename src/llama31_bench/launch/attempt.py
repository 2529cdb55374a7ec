"""The steps of an attempt that run on every rank. A pause or a missed target exits 0, or srun would kill the rest."""

from functools import partial
from pathlib import Path

from llama31_bench.config.placement import Placement
from llama31_bench.config.run import Run, resolve
from llama31_bench.console import warn
from llama31_bench.errors import Exit
from llama31_bench.launch import health
from llama31_bench.launch.job import Job
from llama31_bench.launch.ranks import Work, on_every_rank
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.launch.training import Training
from llama31_bench.run_folder.health_record import HEALTH


def train(job: Job, training: Training, pause: PauseRequest) -> int:
    with job.noting_refusal():
        return training.launch(_current_run(job), pause, partial(_on_rank, job, training.on_rank))


def probe(job: Job, pause: PauseRequest) -> int:
    def work(run: Run, placement: Placement, pause: PauseRequest) -> int:
        from llama31_bench.launch.probe import probe as probe_nodes

        for warning in probe_nodes(run, placement, job.nodes, run.output_dir / "nodes.json", pause.is_made):
            warn(warning)
        return Exit.DONE

    with job.noting_refusal():
        return on_every_rank(partial(_on_rank, job, work), _current_run(job), pause)


def measure_health(job: Job, pause: PauseRequest) -> int:
    """The job's next step shows the verdict."""
    with job.noting_refusal():
        work = partial(_on_rank, job, health.on_rank(run := resolve(job.config()), job.folder / HEALTH, _silent))
        return health.launch(work, run, job.folder / HEALTH, pause)


def _silent(_: Path) -> int:
    return Exit.DONE


def _current_run(job: Job) -> Run:
    record = job.read_record()
    assert record.current is not None
    return job.run(record.current, record.experiments[record.current].seed)


def _on_rank(job: Job, work: Work, run: Run, placement: Placement, pause: PauseRequest) -> int:
    with job.noting_refusal():
        work(run, placement, pause)
    return Exit.DONE

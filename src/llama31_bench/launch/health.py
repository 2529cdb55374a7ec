"""Starts `health`, on all the nodes that the launcher has, however many the config is for."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from llama31_bench.config.placement import Placement
from llama31_bench.config.run import Run
from llama31_bench.config.schema import Config
from llama31_bench.errors import BadInput, Exit
from llama31_bench.launch.failures import noting_kills
from llama31_bench.launch.placement import launched_as
from llama31_bench.launch.ranks import Work, on_every_rank, resolve_here
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.run_folder.failures import drop_notes
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.health_record import HealthRecord
from llama31_bench.run_folder.heartbeat import beating

Show = Callable[[Path], int]  # prints the verdict that a folder holds, and gives the exit status


def resolve_health(load: Callable[[], Config]) -> Run:
    def is_whole_nodes(config: Config) -> bool:
        ranks, cluster = (launched_as() or Placement()).ranks, config.cluster
        return bool(cluster.nodes and cluster.devices_per_node and ranks % cluster.devices_per_node == 0)

    return resolve_here(load, keeps_cluster=is_whole_nodes)


def on_rank(run: Run, folder: Path, show: Show) -> Work:
    return partial(_on_rank, run, RunFolder(folder), show)


def launch(work: Work, run: Run, folder: Path, pause: PauseRequest) -> int:
    refuse_nemo(run)
    placement = launched_as()
    nodes = placement.ranks // run.layout.devices_per_node if placement else 1
    here = replace(run, layout=replace(run.layout, nodes=nodes))
    with noting_kills(RunFolder(folder)):
        return on_every_rank(work, here, pause)


def refuse_nemo(run: Run) -> None:
    if run.config.engine == "nemo":
        raise BadInput("engine: `health` times the steps of engine=megatron; add that to the command")


def set_aside(folder: Path) -> None:
    """An earlier check's files become `health.attempt1.json` and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [path for path in (HealthRecord.path_in(folder), RunFolder(folder).report) if path.exists()]
    attempt = next(number for number in count(1) if not any(folder.glob(f"*.attempt{number}.*")))
    for path in files:
        path.rename(path.with_suffix(f".attempt{attempt}{path.suffix}"))
    drop_notes(RunFolder(folder).ranks)
    RunFolder(folder).lock.touch()  # `status` reads no output of srun that is older


def _on_rank(wanted: Run, folder: RunFolder, show: Show, here: Run, placement: Placement, pause: PauseRequest) -> int:
    from llama31_bench.measure.health.check import check_health

    with ExitStack() as held:
        if placement.rank == 0:
            held.enter_context(folder.locked())
            set_aside(folder.path)
            held.enter_context(beating(folder.heartbeat))
        check_health(replace(here, layout=wanted.layout), placement, pause.is_made, folder, partial(_keep, folder))
    return show(folder.path) if placement.rank == 0 else Exit.DONE


def _keep(folder: RunFolder, record: HealthRecord) -> None:
    from llama31_bench.results.report.page import write_report

    record.write(folder.path)
    write_report([], None, folder.report, {folder.path: record})

"""`train`."""

import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import typer

from llama31_bench.cli.arguments import Words
from llama31_bench.cli.output import say, say_list, warn
from llama31_bench.cli.plan import show_plan
from llama31_bench.cli.ranks import Work, on_every_rank, refuse_lone_process, reported_once, resolve_for
from llama31_bench.config.kernels import EMULATED, check_installed
from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.reference import Translation, from_flags
from llama31_bench.config.run import Run
from llama31_bench.engine.admission import Admission, admit
from llama31_bench.engine.libraries import prepare_libraries
from llama31_bench.engine.placement import Placement, launched_as
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.errors import BadInput, Exit
from llama31_bench.planning.plan import make_plan
from llama31_bench.results.folder import RunFolder
from llama31_bench.results.log import read_log

_EXITS = {"success": Exit.DONE, "aborted": Exit.NO, "paused": Exit.PAUSED}


def train(words: Words = None) -> None:
    """Train to the target. Run the same command again to resume.

    Also takes the flags of the MLCommons reference's pretrain_llama31.py, such as --size, --gbs and --dryrun.
    """
    started_at, placement = time.time(), launched_as()
    reference, rest = from_flags(words or [])
    source, overrides = split_arguments(rest, reference.base_config or "demo")
    overrides += [*reference.overrides, *(f"seed={seed}" for seed in reference.seeds[:1])]
    speaks = placement is None or placement.rank == 0
    for note in reference.notes if speaks else ():
        warn(note)
    with PauseRequest().listening() as pause, ExitStack() as held:
        run = resolve_for(placement, partial(load_config, source, overrides))
        if "--dryrun" in reference.given:
            show_plan(run, make_plan(run))
        elif reference.experiments > 1:
            raise typer.Exit(_train_in_turn(run, reference, placement, pause))
        else:
            raise typer.Exit(on_every_rank(training_work(run, placement, held, started_at), run, placement, pause))


def training_work(run: Run, placement: Placement | None, held: ExitStack, started_at: float) -> Work:
    """A lone process is admitted at once. A launcher's ranks connect first, so that all hear of a refusal."""
    if placement is None or placement.rank == 0:
        show_plan(run, make_plan(run))
    admission = partial(admit, run, held)
    if placement is None:
        refuse_lone_process(run)
        admission = partial(copy, admission())
    with reported_once(placement):
        check_installed(run.kernels)
    if run.device == "cpu":
        _engine(run)  # forked ranks share the imports
    return partial(_work, run, admission, started_at)


def _engine(run: Run) -> Callable[..., str]:
    prepare_libraries(run)
    from llama31_bench.engine.train import train as train_rank

    return train_rank


def _train_in_turn(run: Run, reference: Translation, placement: Placement | None, pause: PauseRequest) -> int:
    """The reference's `--num_exps`."""
    if placement:
        raise BadInput("--num_exps: under a launcher, one command is one run; run.sub takes NEXP")
    verdict = Exit.DONE
    for number in range(reference.experiments):
        folder, result = RunFolder(run.output_dir / f"run_{number}"), run.output_dir / f"result_{number}.txt"
        if not result.exists():
            own = replace(run, output_dir=folder.path, seed=dict(enumerate(reference.seeds)).get(number))
            with ExitStack() as held:
                status = on_every_rank(training_work(own, None, held, time.time()), own, None, pause)
            if status not in (Exit.DONE, Exit.NO):
                return status
            shutil.copyfile(folder.log, result)
        verdict = verdict if read_log(result).status == "success" else Exit.NO
    return verdict


def _work(
    run: Run, admission: Callable[[], Admission], started_at: float, placement: Placement, pause: PauseRequest
) -> int:
    return _EXITS[_engine(run)(run, admission, placement, pause, started_at, partial(show_verdict, run))]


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
    if run.kernels.emulated:
        say(EMULATED, "yellow")
    if run.departures:
        keys = ", ".join(departure.key for departure in run.departures)
        say(f"This is no benchmark result. Its configuration departs from the rules in {keys}.", "yellow")
    say(f"Report: {RunFolder(run.output_dir).report}")

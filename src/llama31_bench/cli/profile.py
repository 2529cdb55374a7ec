"""`profile`."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Annotated, Any

import typer

from llama31_bench.cli.arguments import Json, Words, config_from
from llama31_bench.cli.failures import OUT_OF_MEMORY
from llama31_bench.cli.output import say, say_json, say_table
from llama31_bench.cli.ranks import on_every_rank, refuse_lone_process, reported_once, resolve_for
from llama31_bench.config.kernels import check_installed
from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.run import Run
from llama31_bench.engine.libraries import prepare_libraries
from llama31_bench.engine.placement import Placement, launched_as
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.errors import BadInput, Exit

_COLUMNS = {
    "step, s": ("step_seconds", ".3f"),
    "forward": ("forward_seconds", ".3f"),
    "backward": ("backward_seconds", ".3f"),
    "optimizer": ("optimizer_seconds", ".3f"),
    "tokens/s/device": ("tokens_per_second_per_device", ",.0f"),
    "TFLOP/s": ("tflops_per_device", ".4g"),
    "MFU": ("mfu", ".1%"),
    "peak GiB": ("peak_memory_gib", ".2f"),
}


def profile(
    words: Words = None,
    warmup: Annotated[int, typer.Option(min=0, help="Steps before the measured ones.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Measured steps.")] = 5,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Measure each value. Several give every combination.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure training steps on synthetic data."""
    placement = launched_as()
    if sweep:
        if placement:
            raise BadInput("--sweep: each case needs ranks of its own; under a launcher, start one command for each")
        cases = _sweep(words or [], sweep, [f"--warmup={warmup}", f"--steps={steps}"])
        measured = [case for case in cases if "step_seconds" in case]
        best = max(measured, key=lambda case: case["tokens_per_second"], default={})
        say_json(best | {"cases": cases}) if as_json else _show(cases)
        raise typer.Exit(Exit.DONE if measured else Exit.NO)
    with PauseRequest().listening() as pause:
        run = resolve_for(placement, partial(config_from, words))
        if run.config.engine == "nemo":
            raise BadInput("engine: `profile` measures engine=megatron only; for NeMo, give `train` a profiler block")
        with reported_once(placement):
            check_installed(run.kernels)
        if placement is None:
            refuse_lone_process(run)
        if run.device == "cpu":
            _engine(run)  # forked ranks share the imports
        raise typer.Exit(on_every_rank(partial(_work, run, warmup, steps, as_json), run, placement, pause))


def _engine(run: Run) -> Callable[..., dict[str, Any]]:
    prepare_libraries(run)
    from llama31_bench.engine.profile import profile as measure

    return measure


def _work(run: Run, warmup: int, steps: int, as_json: bool, placement: Placement, pause: PauseRequest) -> int:
    result = _engine(run)(run, placement, pause, warmup, steps)
    if placement.rank == 0:
        say_json(result) if as_json else _show([result])
    return Exit.DONE


def _sweep(words: list[str], sweeps: list[str], options: list[str]) -> list[dict[str, Any]]:
    """Each case has a process of its own, so that running out of memory is a result and not the end."""
    source, overrides = split_arguments(words, "demo")
    choices = [[f"{key}={value}" for value in _values(values)] for key, _, values in (s.partition("=") for s in sweeps)]
    for setting in (setting for choice in choices for setting in choice):
        load_config(source, [*overrides, setting])
    cases = []
    for settings in product(*choices):
        command = [
            sys.executable,
            "-m",
            "llama31_bench",
            "profile",
            "--json",
            *options,
            "--",
            source,
            *overrides,
            *settings,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            case = json.loads(result.stdout)
        else:  # on a CPU it is the kernel that ends a process which takes too much
            exhausted = result.returncode == -signal.SIGKILL or any(
                sign in result.stderr for sign in (OUT_OF_MEMORY, "SIGKILL")
            )
            last_line = result.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            case = {"out_of_memory": exhausted, "error": OUT_OF_MEMORY if exhausted else last_line}
        cases.append({"settings": list(settings)} | case)
    return cases


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return re.findall(r"\[[^\]]*\]|[^,]+", text) or [""]


def _show(cases: list[dict[str, Any]]) -> None:
    rows = [
        [
            " ".join(case.get("settings", [])),
            *(format(case[key], form) if key in case else "" for key, form in _COLUMNS.values()),
            case.get("error", ""),
        ]
        for case in cases
    ]
    say_table(rows, ["", *_COLUMNS, ""])
    for assumed in dict.fromkeys(
        f"{case['peak_tflops']:.4g} TFLOP/s ({case['peak_source']})" for case in cases if "mfu" in case
    ):
        say(f"MFU is of {assumed}.")

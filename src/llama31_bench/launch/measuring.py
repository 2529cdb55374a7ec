"""Starts `profile` and `simulate`."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from llama31_bench.config.kernels import check_installed
from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.placement import Placement
from llama31_bench.config.run import Run
from llama31_bench.errors import BadInput, Exit
from llama31_bench.launch.failures import OUT_OF_MEMORY
from llama31_bench.launch.libraries import prepare_libraries
from llama31_bench.launch.placement import launched_as
from llama31_bench.launch.ranks import on_every_rank
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.planning.memory import estimate_memory
from llama31_bench.planning.remedies import ways_to_fit

Show = Callable[[dict[str, Any]], None]


def simulate(run: Run, rank: int | None) -> dict[str, Any]:
    """By default, a rank of the pipeline stage that `plan` finds fullest."""
    layout = run.layout
    if run.config.engine == "nemo":
        raise BadInput("engine: `simulate` runs engine=megatron only")
    if rank is None:
        rank = estimate_memory(run).pipeline_rank * layout.ranks // layout.pipeline
    if rank >= layout.ranks:
        raise BadInput(f"--rank: {rank}, but this job's ranks go from 0 to {layout.ranks - 1}")
    here = replace(run, kernels=replace(run.kernels, emulated=run.kernels.transformer_engine))
    check_installed(here.kernels)
    prepare_libraries(here)
    from llama31_bench.measure.simulate import simulate as simulate_rank

    result = simulate_rank(here, rank)
    return result | {"ways_to_fit": [] if result["fits"] else ways_to_fit(run, result["peak_memory_gib"])}


def profile(run: Run, warmup: int, steps: int, show: Show) -> int:
    """Rank 0 calls `show`."""
    if run.config.engine == "nemo":
        raise BadInput("engine: `profile` measures engine=megatron only; for NeMo, give `train` a profiler block")
    with PauseRequest().listening() as pause:
        return on_every_rank(partial(_profile_rank, warmup, steps, show), run, pause)


def _profile_rank(warmup: int, steps: int, show: Show, run: Run, placement: Placement, pause: PauseRequest) -> int:
    from llama31_bench.measure.profile import profile as measure

    result = measure(run, placement, pause.is_made, warmup, steps)
    if placement.rank == 0:
        show(result)
    return Exit.DONE


def sweep(words: list[str], sweeps: list[str], warmup: int, steps: int) -> dict[str, Any]:
    """The fastest case's figures, and all "cases". Each has its own process, so that it may run out of memory."""
    if launched_as():
        raise BadInput("--sweep: each case needs ranks of its own; under a launcher, start one command for each")
    source, overrides = split_arguments(words, "demo")
    choices = [[f"{key}={value}" for value in _values(values)] for key, _, values in (s.partition("=") for s in sweeps)]
    for setting in (setting for choice in choices for setting in choice):
        load_config(source, [*overrides, setting])
    command = [sys.executable, "-m", "llama31_bench", "profile", "--json", f"--warmup={warmup}", f"--steps={steps}"]
    cases = [
        {"settings": list(each)} | _case([*command, "--", source, *overrides, *each]) for each in product(*choices)
    ]
    measured = [case for case in cases if "step_seconds" in case]
    return max(measured, key=lambda case: case["tokens_per_second"], default={}) | {"cases": cases}


def _case(command: list[str]) -> dict[str, Any]:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return dict(json.loads(result.stdout))
    killed = result.returncode == -signal.SIGKILL or "SIGKILL" in result.stderr  # as a CPU's memory runs out
    if killed or OUT_OF_MEMORY in result.stderr:
        return {"out_of_memory": True, "error": OUT_OF_MEMORY}
    return {"out_of_memory": False, "error": result.stderr.strip().rpartition("\n")[2].removeprefix("error: ")}


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets."""
    return re.findall(r"\[[^\]]*\]|[^,]+", text) or [""]

"""Counts what one step does on a rank of a cluster: ours, beside stock Megatron-Core with NVIDIA's settings.

    python benchmarks/cluster.py                       # 405B on 512 H100 and on 512 GB200, and 8B on 8 H100
    python benchmarks/cluster.py llama31_8b_h100_8x8

It needs no GPU. Counts are not times.
"""

import argparse
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

from llama31_bench.compat.warnings import quiet_libraries
from llama31_bench.config.loading import load_config
from llama31_bench.config.run import Run, resolve
from llama31_bench.launch.libraries import prepare_libraries
from llama31_bench.launch.measuring import simulate
from llama31_bench.rules.gpus import GIB

COLUMNS = ("TFLOP", "collective calls", "collective GiB", "device operations", "peak GiB", "host reads")


def figures(simulated: dict[str, Any]) -> tuple[float, ...]:
    """Memory is without the allowance, which is the same guess on both sides."""
    traffic = simulated["collectives"].values()
    return (
        simulated["tflop"],
        sum(each["calls"] for each in traffic),
        sum(each["gib"] for each in traffic),
        simulated["device_operations"],
        simulated["peak_memory_gib"] - simulated["memory_breakdown_gib"]["allowance"],
        simulated["host_reads"],
    )


def ours(run: Run, rank: int) -> tuple[float, ...]:
    quiet_libraries()
    return figures(simulate(run, rank))


def theirs(run: Run, rank: int) -> tuple[float, ...]:
    quiet_libraries()
    logging.getLogger("megatron.core.rerun_state_machine").disabled = True  # it warns of its own defaults
    prepare_libraries(run := replace(run, kernels=replace(run.kernels, emulated=True)))
    from stock import StockLlama

    from llama31_bench.measure.simulate import count_whole_step
    from llama31_bench.measure.simulated_rank import metered_rank

    with metered_rank(run, rank) as meter:
        counts = count_whole_step(run, StockLlama(run, meter).take_steps)
    calls, size = (sum(n for key, n in counts.items() if key[0] == kind) for kind in ("calls", "bytes"))
    return (
        counts["flops"] / 1e12,
        calls,
        size / GIB,
        counts["operations"],
        meter.memory.peak / GIB,
        counts["host_reads"],
    )


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "configs", nargs="*", default=["llama31_405b_h100_64x8", "llama31_8b_h100_1x8", "llama31_405b_gb200_128x4"]
    )
    runs = {name: resolve(load_config(name.split()[0], name.split()[1:])) for name in parser.parse_args().configs}
    cases = [
        (name, rank)
        for name, run in runs.items()
        for rank in sorted({0, (run.layout.ranks - 1) * (run.layout.pipeline > 1)})
    ]
    quiet_libraries()  # torch reads its log level from the environment at import
    multiprocessing.set_forkserver_preload(["lightning.pytorch", "torch._dynamo"])
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        results = [[pool.submit(side, runs[name], rank) for side in (ours, theirs)] for name, rank in cases]
        print(_row("Step", "", *COLUMNS), "|---" * (2 + len(COLUMNS)) + "|", sep="\n")
        for (name, rank), pair in zip(cases, results, strict=True):
            own, other = (each.result() for each in pair)
            print(_row(f"`{name}`, rank {rank}", "ours", *(f"{figure:,.6g}" for figure in own)))
            print(_row("", "theirs", *(f"{figure:,.6g}" for figure in other)))
            print(_row("", "ratio", *(f"{a / b:.3f}" for a, b in zip(own, other, strict=True))), flush=True)


if __name__ == "__main__":
    main()

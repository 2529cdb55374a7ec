"""Kills a two-rank run with SIGKILL at seeded random moments, and checks that it ends as an uninterrupted one does.

    python scripts/kill_and_resume.py --kills 20

The run saves at every step. Every other kill waits until a checkpoint is being written.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

STEPS_PER_KILL = 5


def start(folder: Path, steps: int) -> subprocess.Popen[bytes]:
    settings = ["seed=1", "cluster.devices_per_node=2", "checkpoint.every_steps=1", "eval.every=48", "eval.samples=16"]
    command = ["-m", "llama31_bench", "train", "demo", *settings, "eval.target=0", f"stop.max_steps={steps}"]
    with folder.with_suffix(".txt").open("a") as output:
        return subprocess.Popen([sys.executable, *command, f"output_dir={folder}"], stdout=output, stderr=output)


def wait_for(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"the run ended with status {process.returncode} before it could be killed")
        time.sleep(0.001)


def numbers(folder: Path) -> list[tuple[float | None, ...]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [tuple(line.get(key) for key in ("step", "loss", "grad_norm", "eval_loss")) for line in lines]


def kill_once(folder: Path, steps: int, draw: random.Random, during_save: bool) -> str:
    def blocks() -> int:
        return (folder / "mllog.txt").read_text().count("block_start") if (folder / "mllog.txt").exists() else 0

    before, process = blocks(), start(folder, steps)
    wait_for(lambda: blocks() > before, process)
    ranks, done = psutil.Process(process.pid).children(), (folder / "metrics.jsonl").read_text().count("\n")
    goal = done + draw.randrange(STEPS_PER_KILL - 1)
    wait_for(lambda: (folder / "metrics.jsonl").read_text().count("\n") >= goal, process)
    if during_save:
        wait_for(lambda: any(folder.glob("checkpoints/.*.partial")), process)
    time.sleep(draw.uniform(0, 0.02 if during_save else 0.1))
    victims = {"rank 0": ranks[:1], "rank 1": ranks[1:], "the launcher": [process], "all": [*ranks, process]}
    whom = draw.choice(list(victims))
    for victim in victims[whom]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.wait(30)
    if [rank for rank in psutil.wait_procs(ranks, timeout=5)[1] if rank.status() != psutil.STATUS_ZOMBIE]:
        raise SystemExit(f"a rank outlived the kill of {whom}")
    saving = ", during a save" if any(folder.glob("checkpoints/.*.partial")) else ""
    return f"killed {whom} after step {len(numbers(folder))}{saving}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, steps = random.Random(options.seed), STEPS_PER_KILL * (options.kills + 1)
    with tempfile.TemporaryDirectory() as scratch:
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        for kill in range(options.kills):
            print(kill_once(killed, steps, draw, during_save=kill % 2 == 1), flush=True)
        statuses = [start(folder, steps).wait() for folder in (killed, whole)]
        if statuses != [3, 3] or len(numbers(whole)) != steps or numbers(killed) != numbers(whole):
            raise SystemExit(
                f"the runs differ (exit statuses {statuses}):\n{killed.with_suffix('.txt').read_text()[-2000:]}"
            )
    print(f"after {options.kills} kills, all {steps} steps equal the uninterrupted run's bit for bit")


if __name__ == "__main__":
    main()

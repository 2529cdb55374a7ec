"""Signals, hangs and deaths, on real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.ranks import all_gone, assert_same_numbers, ranks_of, started, wait_for_step
from support.runs import ROOT, cli, metrics, refused, summary, wait_until

LONG = ["stop.max_steps=100K", "optimizer.total_steps=100K"]
TWO = ["cluster.devices_per_node=2"]


@pytest.mark.parametrize(
    ("number", "whom"),
    [(signal.SIGUSR1, "rank 1"), (signal.SIGTERM, "rank 0"), (signal.SIGTERM, "launcher"), (signal.SIGINT, "all")],
)
def test_a_signal_to_anyone_pauses_everyone(corpus, number, whom):
    with started(corpus.words(*LONG, *TWO), start_new_session=True) as process:
        wait_for_step(process, 2)
        ranks = ranks_of(process)
        os.kill(
            {"rank 0": ranks[0].pid, "rank 1": ranks[1].pid, "launcher": process.pid, "all": -process.pid}[whom], number
        )
        assert process.wait(60) == 75
    assert all_gone(ranks)
    assert summary()["status"] == "paused"
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step_{len(metrics()):08d}"]


def test_a_signal_during_initialization_pauses_before_the_clock_starts(corpus, uninterrupted):
    with started(corpus.words()) as process:
        wait_until(Path("run/.lock").exists)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(120) == 75
    assert not Path("run/mllog.txt").exists()
    cli("train", *corpus.words())
    assert_same_numbers("run", uninterrupted, 0)


def test_a_second_job_is_refused_and_a_dead_rank_ends_the_others(corpus):
    words = corpus.words(*LONG, *TWO)
    with started(words) as process:
        wait_for_step(process, 1)
        refused(cli("train", *words), "another job")
        ranks = ranks_of(process)
        ranks[1].kill()
        assert process.wait(15) == 1
    assert all_gone(ranks)
    assert "rank 1 was killed by SIGKILL" in Path("output.txt").read_text()


def test_the_watchdog_ends_a_rank_that_is_stuck_in_a_collective(corpus):
    script = """
import sys, time, torch.distributed as dist
from llama31_bench.cli.app import main
from llama31_bench.compat.libraries import hide_gpu_libraries
hide_gpu_libraries()
from llama31_bench.engine.module import Pretraining
def stuck_on_purpose(self, batch, index):
    if self.global_step == 2 and dist.get_rank() == 1:
        time.sleep(600)
Pretraining.on_train_batch_start = stuck_on_purpose
main()
"""
    with started(corpus.words(*TWO, "stop.max_step_seconds=5"), [sys.executable, "-c", script]) as process:
        wait_for_step(process, 2)
        ranks, began = ranks_of(process), time.monotonic()
        assert process.wait(60) == 1
    assert time.monotonic() - began < 25
    assert all_gone(ranks)
    assert "megatron" in Path("run/stacks/rank_0.txt").read_text()
    assert "stuck_on_purpose" in Path("run/stacks/rank_1.txt").read_text()
    assert "stop.max_step_seconds" in Path("output.txt").read_text()


@pytest.mark.slow
def test_a_run_survives_sigkill_at_random_moments():
    assert subprocess.run([sys.executable, ROOT / "scripts" / "kill_and_resume.py", "--kills", "4"]).returncode == 0

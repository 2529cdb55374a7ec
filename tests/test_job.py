"""The job's decisions and its node checks, without Slurm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from llama31_bench.engine.devices import bind_near
from llama31_bench.job.probe import slow_nodes

from support.runs import ROOT, cli, cli_json, refused

BENCHMARK_CONFIGS = sorted(path.stem for size in ("405b", "8b") for path in ROOT.glob(f"config/llama31_{size}*.yaml"))


@pytest.fixture
def job(corpus, monkeypatch):
    config, *words = corpus.words("stop.max_steps=2", "eval.every=16")
    variables = {"LOGDIR": "logs", "JOB_NODES": "n1", "SLURM_JOB_ID": "1", "JOB_QUEUED": "100 160", "CONFIG": config}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return lambda step, *more: cli("job", *step.split(), "--", *words, *more)


@pytest.mark.parametrize("name", BENCHMARK_CONFIGS)
def test_plan_finds_no_problem_in_a_benchmark_config(name):
    plan = cli_json("plan", name)
    assert (plan["problems"], plan["mllog"]["submission_division"]) == ([], "closed")


def test_crashes_are_retried_up_to_the_limit(job, monkeypatch):
    monkeypatch.setenv("MAX_RETRIES", "2")
    job("check")
    assert [job("next").stdout.strip() for _ in range(4)] == ["start", "start", "start", "finish"]
    result = job("finish")
    assert (result.returncode, result.stdout.count("crashed after step 0")) == (1, 3)
    assert "start 1: 60 s" in result.stdout


def test_a_time_limit_too_short_for_one_step_does_not_requeue_for_ever(job):
    assert [(job("check"), job("next --time-is-up=1"))[1].stdout.strip() for _ in range(3)] == [
        "requeue",
        "requeue",
        "finish",
    ]
    assert "--time" in job("finish").stderr


def test_a_new_job_in_the_same_folder_adds_runs_and_refuses_other_settings(job, monkeypatch):
    for step in ("check", "next", "probe", "train", "next"):
        assert job(step).returncode == 0
    first = Path("logs/result_0.txt").read_bytes()
    refused(job("check", "optimizer.lr=1"), "optimizer.lr")
    monkeypatch.setenv("NEXP", "2")
    for step in ("check", "next", "train", "next"):
        job(step)
    assert Path("logs/result_0.txt").read_bytes() == first != Path("logs/result_1.txt").read_bytes()


def probe_on_four_nodes(corpus, started, prelude):
    cli("index", *corpus.words())
    script = f"""
import os, time, multiprocessing, pathlib, torch.distributed as dist
from llama31_bench.config.loading import load_config
from llama31_bench.config.run import resolve
from llama31_bench.engine.placement import Placement
from llama31_bench.job import probe
def node(rank):
    {prelude}
    run = resolve(load_config("demo", {corpus.words("cluster.nodes=4")[1:]!r}))
    placement = Placement(rank, 4, 0, 4, f"tcp://127.0.0.1:{{port}}")
    print(*probe.probe(run, placement, list("abcd"), pathlib.Path("n.json")))
port = 20_000 + os.getpid() % 9000
for rank in {started}:
    multiprocessing.get_context("fork").Process(target=node, args=(rank,)).start()
"""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=environment)


def test_the_all_reduce_test_names_a_slow_node(corpus):
    slow = "real = dist.all_reduce; dist.all_reduce = lambda *a, **k: (time.sleep(0.4 * (rank == 3)), real(*a, **k))"
    result = probe_on_four_nodes(corpus, [0, 1, 2, 3], slow)
    assert "node d is slow" in result.stdout, result.stderr
    seconds = {
        name: min(n["all_reduce_seconds"]["with a neighbour"])
        for name, n in json.loads(Path("n.json").read_text()).items()
    }
    assert [name for name in seconds if seconds[name] > 0.3] == ["d"]


def test_the_roll_call_names_a_missing_node(corpus):
    assert "missing after 3 s: node c\n" in probe_on_four_nodes(corpus, [0, 1, 3], "probe.SECONDS_TO_APPEAR = 3").stderr


def test_a_slow_nodes_neighbours_are_not_blamed():
    times = {"a": [0.01], "b": [0.01, 0.5], "c": [0.5, 0.5], "d": [0.5, 0.01], "e": [0.01]}
    warnings = slow_nodes({name: {"within the node": [0.01], "with a neighbour": own} for name, own in times.items()})
    assert [warning.split()[1] for warning in warnings] == ["c"]


def test_a_rank_is_bound_to_the_cpus_next_to_its_device():
    allowed = os.sched_getaffinity(0)
    try:
        Path("local_cpulist").write_text(f"{max(allowed)},9000-9003\n")
        bind_near(Path())
        assert os.sched_getaffinity(0) == {max(allowed)}
    finally:
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), allowed)

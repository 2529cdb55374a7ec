import json
from pathlib import Path

import pytest

from support.runs import cli, cli_json, in_subprocess, metrics, refused


def test_the_parts_add_up_to_the_step_and_nothing_is_written(corpus):
    result = cli_json("profile", *corpus.words("data.validation=absent"))
    parts = sum(result[f"{part}_seconds"] for part in ("forward", "backward", "optimizer"))
    assert 0.5 * result["step_seconds"] < parts < 1.5 * result["step_seconds"]
    assert result["tokens_per_second"] == pytest.approx(8 * 32 / result["step_seconds"])
    flops = result["tokens_per_second"] * cli_json("plan", *corpus.words())["flops_per_token"]
    assert result["mfu"] == pytest.approx(flops / 1e12 / result["peak_tflops"])
    assert list(Path().iterdir()) == []


def test_several_ranks_print_one_object_and_trace_each_stage(corpus):
    layout = [
        "cluster.devices_per_node=2",
        "parallel.pipeline=2",
        "parallel.virtual_pipeline=2",
        "profiler.enabled=true",
    ]
    result = json.loads(in_subprocess("profile", *corpus.words(*layout), "--json", "--steps=2").stdout)
    assert result["tokens_per_second_per_device"] == result["tokens_per_second"] / 2
    assert sorted(path.name for path in Path("run/profile").glob("trace*")) == ["trace_rank0.json", "trace_rank1.json"]


def test_a_sweep_records_running_out_of_memory_as_a_result(corpus):
    result = cli_json("profile", *corpus.words(), "--steps=1", "--sweep", "model.vocab_size=256,1000B")
    assert [case["out_of_memory"] for case in result["cases"]] == [False, True]
    assert result["settings"] == ["model.vocab_size=256"]
    refused(cli("profile", "--sweep", "batch.micro_sise=1,2"), "batch.micro_size")


def test_train_traces_its_window_and_records_throughput(corpus, uninterrupted):
    cli("train", *corpus.words("profiler.enabled=true", "profiler.wait=2", "profiler.active=2"))
    trace = json.loads(Path("run/profile/trace_rank0.json").read_text())["traceEvents"]
    assert {e["name"] for e in trace if e["name"].startswith("ProfilerStep")} == {"ProfilerStep#3", "ProfilerStep#4"}
    assert "aten::mm" in Path("run/profile/operators_rank0.txt").read_text()
    assert all(0 < line["mfu"] < 1 and line["peak_memory_gib"] > 0 for line in metrics(uninterrupted))
    assert not (uninterrupted / "profile").exists()

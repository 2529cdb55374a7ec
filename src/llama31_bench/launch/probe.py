"""Checks every node before the clock starts: that it is there, sees the files, and is as fast as the others."""

import json
import os
import statistics
import time
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from llama31_bench import atomic
from llama31_bench.config.hub import is_hub_name
from llama31_bench.config.placement import Placement
from llama31_bench.config.run import Run
from llama31_bench.data.sources import open_sources
from llama31_bench.engine import environment
from llama31_bench.engine.devices import claim_device
from llama31_bench.errors import BadInput, ReportedByRankZero, RunFailed
from llama31_bench.run_folder.folder import RunFolder

SECONDS_TO_APPEAR = 300
_SLOW = 2  # times the median
_NOISE_SECONDS = 0.002
_REPEATS = 5


def probe(run: Run, placement: Placement, nodes: list[str], record: Path) -> list[str]:
    """Writes each node's findings to `record`. Returns warnings, on rank 0."""
    per_node = run.layout.devices_per_node
    store = _roll_call(placement, nodes, per_node)
    found: dict[str, Any] = {}
    try:
        device = claim_device(run, placement)
        if placement.local_rank == 0:
            _look_for_files(run)
            found = environment.describe(device)
    except BadInput as error:
        found = {"problem": str(error)}
    store.set(f"found {placement.rank}", json.dumps(found))
    if placement.rank == 0:
        reports = [json.loads(store.get(f"found {rank}")) for rank in range(placement.ranks)]
        problems = {nodes[rank // per_node]: r["problem"] for rank, r in enumerate(reports) if "problem" in r}
        store.set("problems", str(len(problems)))
        if problems:
            raise BadInput(f"on {_some(list(problems))}: {next(iter(problems.values()))}")
    elif int(store.get("problems")):
        raise ReportedByRankZero

    backend = "nccl" if device.type == "cuda" else "gloo"
    waiting = timedelta(seconds=SECONDS_TO_APPEAR)
    dist.init_process_group(backend, store=store, rank=placement.rank, world_size=placement.ranks, timeout=waiting)
    own = _time_all_reduces(placement.rank // per_node, len(nodes), per_node, device)
    store.set(f"seconds {placement.rank}", json.dumps(own))
    dist.destroy_process_group()
    if placement.rank > 0:
        store.add("done", 1)
        return []
    seconds = {name: json.loads(store.get(f"seconds {number * per_node}")) for number, name in enumerate(nodes)}
    described = {
        name: reports[number * per_node] | {"all_reduce_seconds": seconds[name]} for number, name in enumerate(nodes)
    }
    atomic.write_text(record, json.dumps(described, indent=2) + "\n")
    while store.add("done", 0) < placement.ranks - 1:  # this process hosts the store
        time.sleep(0.05)
    return slow_nodes(seconds)


def slow_nodes(seconds: dict[str, dict[str, list[float]]]) -> list[str]:
    """A slow link slows both nodes of a pair, so a node counts as slow only if it was with each of its partners."""
    warnings = []
    for test in ("within the node", "with a neighbour"):
        best = {name: min(times[test]) for name, times in seconds.items() if times[test]}
        usual = statistics.median_low(best.values()) if best else 0
        warnings += [
            f"node {name} is slow: an all-reduce {test} took {own * 1e3:.1f} ms, against {usual * 1e3:.1f} ms on others"
            for name, own in best.items()
            if own > _SLOW * usual + _NOISE_SECONDS
        ]
    return warnings


def _roll_call(placement: Placement, nodes: list[str], per_node: int) -> dist.Store:
    if placement.ranks == 1:
        return dist.HashStore()
    address, waiting = urlparse(placement.rendezvous or ""), timedelta(seconds=SECONDS_TO_APPEAR)
    host, port = address.hostname or os.environ["MASTER_ADDR"], address.port or int(os.environ["MASTER_PORT"])
    try:
        store = dist.TCPStore(host, port, is_master=placement.rank == 0, timeout=waiting, wait_for_workers=False)
    except dist.DistError:
        raise RunFailed(
            f"node {nodes[placement.rank // per_node]} cannot reach node {nodes[0]} at {host}:{port}"
        ) from None
    store.set(f"here {placement.rank}", "")
    deadline, absent = time.monotonic() + SECONDS_TO_APPEAR, list(range(placement.ranks if placement.rank == 0 else 0))
    while absent := [rank for rank in absent if not store.check([f"here {rank}"])]:
        if time.monotonic() > deadline:
            missing = list(dict.fromkeys(nodes[rank // per_node] for rank in absent))
            raise RunFailed(f"missing after {SECONDS_TO_APPEAR} s: {_some(missing)}")
        time.sleep(0.1)
    store.set_timeout(3 * waiting)  # so that rank 0 is the first to give up
    return store


def _look_for_files(run: Run) -> None:
    open_sources(run)
    weights = run.initial_weights
    if is_hub_name(weights or "") or RunFolder(run.output_dir).checkpoints.exists():
        weights = None
    folders = {"output_dir": run.output_dir, "data.index_dir": run.index_dir, "checkpoint.initial": weights}
    for key, path in folders.items():
        if path and not (os.access(path, os.R_OK) and any(os.scandir(path))):  # which reads no whole listing
            raise BadInput(f"{key}: {path} is missing, empty or unreadable")


def _time_all_reduces(node: int, nodes: int, per_node: int, device: torch.device) -> dict[str, list[float]]:
    """Within each node, then in pairs of nodes, once with each neighbour."""

    def among(first: int, count: int) -> list[float]:
        ranks = list(range(first * per_node, (first + count) * per_node))
        return [_time_all_reduce(ranks, device)] if first >= 0 and first + count <= nodes and len(ranks) > 1 else []

    own = among(node, 1)
    return {"within the node": own, "with a neighbour": among(node - node % 2, 2) + among(node - (node + 1) % 2, 2)}


def _time_all_reduce(ranks: list[int], device: torch.device) -> float:
    """Only the members take part in making the group; a world's worth of groups would take minutes."""
    group = dist.new_group(ranks, use_local_synchronization=True)
    block, seconds = torch.zeros(2**27 if device.type == "cuda" else 2**18, device=device), []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        dist.all_reduce(block, group=group)
        block[0].item()
        seconds.append(time.perf_counter() - began)
    dist.destroy_process_group(group)
    return min(seconds)


def _some(nodes: list[str]) -> str:
    return f"node {', '.join(nodes[:16])}" + (f" and {len(nodes) - 16} more" if len(nodes) > 16 else "")

"""Which rank a process is, and what that says of the cluster."""

import os
from dataclasses import dataclass

from llama31_bench.config.schema import Config
from llama31_bench.errors import BadInput


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    nodes: int = 1
    rendezvous: str | None = None  # torch's `init_method`; a lone rank needs none


def this_host() -> str:
    """By the name that `sbatch --exclude` takes."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def first_few(names: list[str]) -> str:
    return ", ".join(names[:16]) + (f" and {len(names) - 16} more" if len(names) > 16 else "")


def fit_cluster(config: Config, placement: Placement | None) -> Config:
    """Takes from the launcher what `cluster` leaves open, and refuses a contradiction."""
    nodes, devices = config.cluster.nodes, config.cluster.devices_per_node
    if placement is None:
        return config
    nodes = nodes or (placement.ranks // devices if devices else placement.nodes) or 1
    devices = devices or placement.ranks // nodes
    if nodes * devices != placement.ranks:
        raise BadInput(
            f"cluster.nodes × cluster.devices_per_node: {nodes} × {devices}, but the launcher started "
            f"{placement.ranks} ranks on {placement.nodes} node(s)"
        )
    cluster = config.cluster.model_copy(update={"nodes": nodes, "devices_per_node": devices})
    return config.model_copy(update={"cluster": cluster})

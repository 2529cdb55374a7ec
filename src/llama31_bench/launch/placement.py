"""Which rank this process is, as torchrun or srun tells it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from llama31_bench.config.placement import Placement


def launched_as() -> Placement | None:
    """None if this process is alone, as it also is in a batch script, a step of one task, or an interactive shell."""
    variables = os.environ
    if _is_typed_at_an_srun_shell():
        return None
    slurm_nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
    if (
        "RANK" in variables
        and "WORLD_SIZE" in variables
        and ("TORCHELASTIC_RUN_ID" in variables or variables["WORLD_SIZE"] != "1")
    ):
        rank, ranks = int(variables["RANK"]), int(variables["WORLD_SIZE"])
        per_node = int(variables.get("LOCAL_WORLD_SIZE", ranks // slurm_nodes))
        return Placement(rank, ranks, int(variables.get("LOCAL_RANK", rank % per_node)), ranks // per_node, "env://")
    if (ranks := int(variables.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        address = variables.get("MASTER_ADDR") or node_address(first_node(variables["SLURM_STEP_NODELIST"]))
        port = variables.get("MASTER_PORT") or port_for(int(variables["SLURM_JOB_ID"]), int(variables["SLURM_STEP_ID"]))
        rank, local_rank = int(variables["SLURM_PROCID"]), int(variables["SLURM_LOCALID"])
        return Placement(rank, ranks, local_rank, slurm_nodes, f"tcp://{address}:{port}")
    return None


def _is_typed_at_an_srun_shell() -> bool:
    """In `srun -n2 --pty bash`, no other task runs the command. Only an interactive shell gives it a process group."""
    variables = os.environ
    is_launched = "TORCHELASTIC_RUN_ID" in variables or variables.get("WORLD_SIZE") not in (
        None,
        variables.get("SLURM_NTASKS"),
    )
    if is_launched or not {"SLURM_PTY_PORT", "SLURM_TASK_PID"} <= variables.keys():
        return False
    try:
        shell = int(variables["SLURM_TASK_PID"])
        return os.getpgid(shell) != os.getpgrp() and Path(f"/proc/{shell}/fd/0").is_char_device()
    except OSError:
        return False


def first_node(node_list: str) -> str:
    """Of a list such as `gpu[007-010,012],other`. A container has no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def node_address(name: str) -> str:
    """Slurm's name for a node need not resolve."""
    if shutil.which("scontrol"):
        shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True).stdout
        if address := re.search(r"NodeAddr=(\S+)", shown):
            return address[1]
    return name


def port_for(job: int, step: int) -> int:
    return 20_000 + (61 * job + step) % 10_000  # below the ports that the kernel hands out

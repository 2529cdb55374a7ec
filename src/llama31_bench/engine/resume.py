"""Finds where a job starts, and readies the run folder for it."""

import json
import secrets
import sys
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch.distributed as dist

from llama31_bench import atomic
from llama31_bench.checkpoint import catalog
from llama31_bench.config.loading import dump_config
from llama31_bench.config.run import Run, absolute
from llama31_bench.engine.distributed import from_all_ranks
from llama31_bench.errors import BadInput, ReportedByRankZero
from llama31_bench.results.folder import RunFolder


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None
    step: int = 0
    eval_losses: list[float] = field(default_factory=list)
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints, and what is wrong with each

    def goes_on_in(self, folder: RunFolder) -> bool:
        """Whether the checkpoint is this folder's own, so that its log goes on too."""
        return self.checkpoint is not None and self.checkpoint.parent == folder.checkpoints


def find_start(checkpoints: list[Path]) -> Start:
    """The newest whole checkpoint. The ranks share the reading that it takes to check one."""
    damaged: dict[Path, str] = {}
    for checkpoint in checkpoints:
        findings = from_all_ranks(catalog.find_damage(checkpoint, dist.get_rank(), dist.get_world_size()))
        if not any(findings):
            manifest = catalog.read_manifest(checkpoint)
            return Start(checkpoint, manifest.step, manifest.eval_losses, damaged)
        damaged[checkpoint] = next(filter(None, findings))
    if damaged and dist.get_rank() > 0:
        raise ReportedByRankZero
    if damaged:
        reports = [f"{checkpoint} is damaged: {damage}" for checkpoint, damage in damaged.items()]
        raise BadInput(*reports, f"No whole checkpoint is left. To start afresh, move {checkpoints[0].parent} away.")
    return Start()


def ready_folder(run: Run, start: Start) -> None:
    """The job's first change to the folder, made once nothing can refuse it any more."""
    folder = RunFolder(run.output_dir)
    for checkpoint, damage in start.damaged.items():
        print(f"warning: {checkpoint} is damaged ({damage}); using the checkpoint before it", file=sys.stderr)
        catalog.set_aside(checkpoint)
    catalog.remove_leftovers(folder.checkpoints)
    if (elsewhere := run.config.checkpoint.dir) and not folder.checkpoints.exists():
        own = absolute(elsewhere) / f"{folder.path.name}-seed{run.seed}-{secrets.token_hex(4)}"
        own.mkdir(parents=True)
        folder.checkpoints.symlink_to(own)
    if start.checkpoint:
        print(f"Resuming from step {start.step} ({start.checkpoint})", flush=True)
    if start.goes_on_in(folder):
        folder.summary.unlink(missing_ok=True)
        kept = [line for line in folder.read_metrics() if line["step"] <= start.step]  # later ones will be run again
        atomic.write_text(folder.metrics, "".join(json.dumps(line) + "\n" for line in kept))
    else:
        _keep_earlier_attempt(folder)
        folder.metrics.touch()
    atomic.write_text(folder.config, dump_config(run.resolved_config()))


def _keep_earlier_attempt(folder: RunFolder) -> None:
    """As `mllog.attempt1.txt` and so on. The configuration is copied, so that its seed survives a crash just now."""
    files = [folder.summary, folder.metrics, folder.log, folder.config]
    for attempt in count(1):
        kept = {path: path.with_suffix(f".attempt{attempt}{path.suffix}") for path in files}
        if not any(path.exists() for path in kept.values()):
            break
    for path in filter(Path.exists, files):
        if path == folder.config:
            kept[path].write_bytes(path.read_bytes())
        else:
            path.rename(kept[path])

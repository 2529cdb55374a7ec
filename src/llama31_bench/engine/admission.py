"""Decides whether a job may run in its folder, and from where. One process does this, and it needs no torch."""

import errno
import fcntl
import json
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama31_bench.checkpoint import catalog
from llama31_bench.config.engines import check_engine
from llama31_bench.config.hub import is_hub_name
from llama31_bench.config.kernels import check_installed
from llama31_bench.config.loading import load_config
from llama31_bench.config.run import Run, absolute
from llama31_bench.data.sources import check_data, fingerprints
from llama31_bench.engine.loggers import check_loggers
from llama31_bench.errors import BadInput
from llama31_bench.planning.problems import refuse_hopeless_closed_run
from llama31_bench.results.folder import RunFolder
from llama31_bench.results.log import read_log

# What a resume may not change: it decides the numbers, or stands in the log already.
_FIXED = (
    "benchmark",
    "ruleset",
    "seed",
    "precision",
    "model.",
    "optimizer.",
    "eval.",
    "submission.division",
    "batch.global_size",
    "data.sequence_length",
)


@dataclass(frozen=True)
class Admission:
    run: Run  # with its seed
    data: dict[str, str]  # fingerprints
    checkpoints: list[Path]  # newest first, and not yet checked for damage
    only_summary_missing: bool = False  # the last job died after `run_stop`


def check_inputs(run: Run) -> None:
    refuse_hopeless_closed_run(run)
    check_loggers(run)
    check_engine(run)
    check_installed(run.kernels)
    check_data(run)
    if catalog.newest_first(RunFolder(run.output_dir).checkpoints):
        return
    if (other := run.config.checkpoint.resume_from) and not (absolute(other) / catalog.MANIFEST).exists():
        raise BadInput(
            f"checkpoint.resume_from: {other} is no checkpoint of this project; for weights, use checkpoint.initial"
        )
    if not other and (start := run.initial_weights) and not (is_hub_name(start) or Path(start).exists()):
        raise BadInput(f"checkpoint.initial: {start} does not exist")


def admit(run: Run, held: ExitStack) -> Admission:
    """Changes nothing in an existing run folder. The folder stays locked until `held` is closed."""
    folder = RunFolder(run.output_dir)
    check_inputs(run)
    _lock(folder, held)

    checkpoints, data = catalog.newest_first(folder.checkpoints), fingerprints(run)
    if folder.log.exists() and (status := read_log(folder.log).status):
        if folder.summary.exists() or not folder.config.exists():
            raise BadInput(f"output_dir: {folder.path} holds a finished run ({status}); choose another output_dir")
        run = _with_seed(run, None)
        refuse_changes(run, load_config(folder.config).model_dump())
        return Admission(run, data, [], only_summary_missing=True)
    if checkpoints and not folder.log.exists():
        raise BadInput(f"output_dir: {folder.path} has checkpoints but no {folder.log.name} to go on with")
    borrowed = run.config.checkpoint.resume_from if not checkpoints else None
    checkpoints = [absolute(borrowed)] if borrowed else checkpoints
    for checkpoint in checkpoints:
        with suppress(catalog.Damaged):
            manifest = catalog.read_manifest(checkpoint)
            run = _with_seed(run, manifest.seed)
            stored = dict(manifest.config)
            if borrowed:
                del stored["submission"]  # a new log has its own division
            refuse_changes(run, stored, [key for key in data if data[key] != manifest.data[key]])
            break
    return Admission(_with_seed(run, None), data, checkpoints)


def _lock(folder: RunFolder, held: ExitStack) -> None:
    """The kernel drops the lock when its holder dies, so a crash leaves none behind."""
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(held.enter_context(folder.lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BadInput(f"output_dir: another job is running in {folder.path}") from None
    except OSError as error:
        if error.errno != errno.ENOSYS:  # Lustre mounted without `flock` has no locks to give
            raise


def _with_seed(run: Run, stored: int | None) -> Run:
    """The configured seed, else that of an earlier job in this folder, else a new one."""
    config = RunFolder(run.output_dir).config
    if run.seed is not None:
        return run
    if stored is None and config.exists():
        stored = load_config(config).seed
    return run.with_seed(secrets.randbits(31) if stored is None else stored)


def refuse_changes(run: Run, config: dict[str, Any], changed_data: Sequence[str] = ()) -> None:
    before, now = _flatten(config), _flatten(run.resolved_config().model_dump())
    changes = [
        f"{key}: was {json.dumps(before[key])}, and is now {json.dumps(now[key])}"
        for key in now
        if key.startswith(_FIXED) and key != "model.preset" and before.get(key, now[key]) != now[key]
    ]
    changes += [f"{key}: these are other files than the run began with" for key in changed_data]
    if changes:
        raise BadInput(
            f"output_dir: {run.output_dir} holds a run with another model shape, batch size, data or schedule.",
            *changes,
            "Resume it with its own settings, or choose another output_dir.",
        )


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    nested = {
        f"{name}.{k}": v for name, section in config.items() if isinstance(section, dict) for k, v in section.items()
    }
    return {name: value for name, value in config.items() if not isinstance(value, dict)} | nested

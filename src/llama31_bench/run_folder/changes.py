"""Refuses to go on with a stored run under other settings."""

import json
from collections.abc import Sequence
from typing import Any

from llama31_bench.config.run import Run
from llama31_bench.errors import BadInput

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


def refuse_changes(run: Run, config: dict[str, Any], changed_data: Sequence[str] = ()) -> None:
    before, now = flatten(config), flatten(run.resolved_config().model_dump())
    changes = [
        f"{key}: was {json.dumps(before[key])}, and is now {json.dumps(now[key])}"
        for key in now
        if key.startswith(_FIXED) and key != "model.preset" and before.get(key, now[key]) != now[key]
    ]
    changes += [f"{key}: these are other files or weights than the run began with" for key in changed_data]
    if changes:
        raise BadInput(
            f"output_dir: {run.output_dir} holds a run with another model shape, batch size, data or schedule.",
            *changes,
            "Resume it with its own settings, or choose another output_dir.",
        )


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    nested = {
        f"{name}.{k}": v for name, section in config.items() if isinstance(section, dict) for k, v in section.items()
    }
    return {name: value for name, value in config.items() if not isinstance(value, dict)} | nested

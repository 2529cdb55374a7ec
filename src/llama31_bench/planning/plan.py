"""The answer of `plan`."""

from typing import Any

from llama31_bench.config.logged import logged_settings
from llama31_bench.config.run import Run
from llama31_bench.planning.problems import find_problems


def make_plan(run: Run) -> dict[str, Any]:
    return {
        "parameters": run.shape.parameters,
        "flops_per_token": run.shape.flops_per_token(run.sequence_length),
        "first_eval_samples": run.evaluations.first_step * run.global_batch_size,
        "eval_every_samples": run.evaluations.every_steps * run.global_batch_size,
        "target": run.target,
        "layers_by_stage": run.layout.layers_by_stage(run.shape.layers),
        "mllog": logged_settings(run),
        "problems": find_problems(run),
    }

"""`plan`, and the summary that `train` shows first."""

from itertools import zip_longest
from typing import Any

from llama31_bench.cli.arguments import Json, Words, config_from
from llama31_bench.cli.output import say, say_json, say_list, say_table
from llama31_bench.config.run import Run, resolve
from llama31_bench.planning.plan import make_plan


def plan(words: Words = None, as_json: Json = False) -> None:
    """Show what a run would log, need and take. Reads no data and needs no GPU."""
    run = resolve(config_from(words))
    if as_json:
        say_json(make_plan(run))
    else:
        show_plan(run, make_plan(run))


def show_plan(run: Run, planned: dict[str, Any]) -> None:
    shape, layout, rate, evaluations = run.shape, run.layout, run.learning_rate, run.evaluations
    say(f"{run.rules.name}, ruleset {run.rules.ruleset}, {run.division} division", "bold")
    rows = {
        "Model": f"{shape.parameters:,} parameters in {shape.layers} layers, "
        f"{planned['flops_per_token'] / 1e9:,.4g} GFLOPs per token",
        "Start": run.initial_weights or "random weights",
        "Devices": f"{layout.nodes} × {layout.devices_per_node} {run.device}, {run.precision}; {describe_layout(run)}",
        "Batch": f"{layout.global_batch_size:,} sequences of {run.sequence_length:,} tokens; "
        f"each replica runs {layout.micro_batches} micro-batches of {layout.micro_batch_size}",
        "Learning rate": f"{rate.peak:.4g} after {rate.warmup_steps:,} steps, "
        f"{rate.end:.4g} at step {rate.total_steps:,}",
        "Evaluation": f"{run.eval_samples:,} sequences, first at {planned['first_eval_samples']:,} samples "
        f"(step {evaluations.first_step:,}), then every {planned['eval_every_samples']:,} "
        f"({evaluations.every_steps:,} steps)",
        "Target": f"log-perplexity {run.target:g}",
        "Run folder": str(run.output_dir),
    }
    say_table(rows.items())
    say("\nLogged settings", "bold")
    logged = list(planned["mllog"].items())
    logged += [] if run.seed is not None else [("seed", "drawn at the start")]
    half = (len(logged) + 1) // 2
    say_table([*left, *right] for left, right in zip_longest(logged[:half], logged[half:], fillvalue=("", "")))
    say()
    heading = "This run is no benchmark result:" if run.departures else "This run could not pass:"
    say_list(heading, planned["problems"], "bold yellow")
    if not planned["problems"]:
        say("No problems: the settings are the benchmark's, and the official checker accepts them.", "green")


def describe_layout(run: Run) -> str:
    layout = run.layout
    virtual = f" × {layout.virtual_pipeline} virtual" if layout.interleaved else ""
    return f"data {layout.data}, tensor {layout.tensor}, pipeline {layout.pipeline}{virtual}, context {layout.context}"

"""`profile`."""

from functools import partial
from typing import Annotated, Any

import typer

from llama31_bench.cli.arguments import Json, Words, config_from
from llama31_bench.cli.output import say_json, say_table
from llama31_bench.console import say
from llama31_bench.errors import Exit
from llama31_bench.launch import measuring
from llama31_bench.launch.ranks import resolve_here

_COLUMNS = {
    "step, s": ("step_seconds", ".3f"),
    "forward": ("forward_seconds", ".3f"),
    "backward": ("backward_seconds", ".3f"),
    "optimizer": ("optimizer_seconds", ".3f"),
    "tokens/s/device": ("tokens_per_second_per_device", ",.0f"),
    "TFLOP/s": ("tflops_per_device", ".4g"),
    "MFU": ("mfu", ".1%"),
    "peak GiB": ("peak_memory_gib", ".2f"),
}


def profile(
    words: Words = None,
    warmup: Annotated[int, typer.Option(min=0, help="Steps before the measured ones.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Measured steps.")] = 5,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Measure each value. Several give every combination.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure training steps on synthetic data."""
    show = say_json if as_json else _show
    if sweep:
        show(result := measuring.sweep(words or [], sweep, warmup, steps))
        raise typer.Exit(Exit.DONE if "step_seconds" in result else Exit.NO)
    raise typer.Exit(measuring.profile(resolve_here(partial(config_from, words)), warmup, steps, show))


def _show(result: dict[str, Any]) -> None:
    cases = result.get("cases", [result])
    rows = [
        [
            " ".join(case.get("settings", [])),
            *(format(case[key], form) if key in case else "" for key, form in _COLUMNS.values()),
            case.get("error", ""),
        ]
        for case in cases
    ]
    say_table(rows, ["", *_COLUMNS, ""])
    for assumed in dict.fromkeys(
        f"{case['peak_tflops']:.4g} TFLOP/s ({case['peak_source']})" for case in cases if "mfu" in case
    ):
        say(f"MFU is of {assumed}.")

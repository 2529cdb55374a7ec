"""`health`."""

from functools import partial
from pathlib import Path

import typer

from llama31_bench.cli.arguments import Json, Words, config_from
from llama31_bench.cli.output import figure, say_json, say_list, say_table
from llama31_bench.console import say
from llama31_bench.errors import Exit
from llama31_bench.launch import health as launching
from llama31_bench.launch.signals import PauseRequest
from llama31_bench.results.compare import compare
from llama31_bench.results.published import CREDIT
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.health_record import HEALTH, HealthRecord

_MOST_FINDINGS = 30


def health(words: Words = None, as_json: Json = False) -> None:
    """Measure every device and link, and the training step. Needs no data or checkpoint."""
    with PauseRequest().listening() as pause:
        run = launching.resolve_health(partial(config_from, words))
        work = launching.on_rank(run, folder := run.output_dir / HEALTH, _as_json if as_json else show_health)
        raise typer.Exit(launching.launch(work, run, folder, pause))


def show_health(folder: Path) -> Exit:
    record = HealthRecord.read(folder)
    rows = [
        (each.title, each.unit, *(figure(rate, ",.4g") for rate in (each.typical, each.slowest, each.least)))
        for each in record.measures.values()
    ]
    say_table(rows, ("", "", "typical", "slowest", "least for this GPU"))
    if steps := record.training:
        planned = steps.planned_step_seconds
        say(
            f"\nA training step takes {steps.step_seconds:,.3f} s: {steps.tokens_per_second_per_gpu:,.0f} tokens/s for "
            f"each device, MFU {steps.mfu:.1%}"
            + (f", {planned / steps.step_seconds:.0%} of plan's speed" if planned else "")
        )
        if (row := compare([folder]).rows[0]).share_of_published:
            say(f"That is {row.verdict}.", "bold")
            say(CREDIT, "dim")
    say_list("Notes:", record.notes, "yellow")
    say(f"Report: {RunFolder(folder).report}\n")
    say(record.verdict, "bold green" if record.passed else "bold red")
    show_findings(record.findings, record.exclude)
    return Exit.DONE if record.passed else Exit.NO


def show_findings(findings: list[str], exclude: list[str]) -> None:
    for finding in findings[:_MOST_FINDINGS]:
        say(f"  - {finding}")
    if len(findings) > _MOST_FINDINGS:
        say(f"  The report has the other {len(findings) - _MOST_FINDINGS:,}.")
    if exclude:
        say(f"To run without those nodes, give sbatch --exclude={','.join(exclude)}", "bold")


def _as_json(folder: Path) -> Exit:
    record = HealthRecord.read(folder)
    say_json(record.model_dump())
    return Exit.DONE if record.passed else Exit.NO

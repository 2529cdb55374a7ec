"""Printing. Users' text is never read as markup."""

import json
import logging
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table


def console(stderr: bool = False) -> Console:
    probe = Console(stderr=stderr)
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if probe.is_terminal else 200)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow", stderr=True)


def say_list(heading: str, items: Sequence[str], style: str | None = None) -> None:
    if items:
        say(heading, style)
        for item in items:
            say(f"  - {item}")


def say_table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    cells = [[str(cell) for cell in row] for row in rows]
    for title in header or [""] * len(cells[0]):
        table.add_column(title, overflow="fold")
    for row in cells:
        table.add_row(*row)
    printer = console()
    with printer.capture() as rendered:
        printer.print(table)
    print("\n".join(line.rstrip() for line in rendered.get().splitlines()), flush=True)


def say_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def quiet_libraries() -> None:
    """They warn at import of every optional package that is absent. LLAMA31_BENCH_VERBOSE=1 lets them speak."""
    if not os.environ.get("LLAMA31_BENCH_VERBOSE"):
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        for name, value in {
            "WANDB_SILENT": "true",
            "KINETO_LOG_LEVEL": "6",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }.items():
            os.environ.setdefault(name, value)

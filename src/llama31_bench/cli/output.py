"""Prints lists, tables and JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from rich.table import Table

from llama31_bench.console import console, say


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
    print(json.dumps(value, indent=2, default=BaseModel.model_dump))


def figure(value: float | None, form: str = ",.0f") -> str:
    return "-" if value is None else format(value, form)

"""`prepare` and `index`."""

import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from llama31_bench.cli.arguments import Words, config_from
from llama31_bench.config.run import resolve
from llama31_bench.config.schema import parse_count
from llama31_bench.console import console, say
from llama31_bench.errors import BadInput
from llama31_bench.launch import training


def _positive_count(text: str) -> int:
    try:
        if (count := parse_count(text)) < 1:
            raise ValueError("should be at least 1")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return count


def prepare(
    files: Annotated[list[Path], typer.Argument(help="JSON lines, plain, .gz, .zst, .xz or .bz2; read in order.")],
    tokenizer: Annotated[str, typer.Option(help="A hub name, a folder with a tokenizer.json, or that file.")],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    max_documents: Annotated[
        int | None, typer.Option(parser=_positive_count, metavar="N", help="Keep the first N documents only.")
    ] = None,
    field: Annotated[str, typer.Option(help="The JSON key that holds the text.")] = "text",
) -> None:
    """Tokenize JSON lines into Megatron's token files."""
    from llama31_bench.data.prepare import prepare as prepare_files

    if output.endswith("/") or not output:
        raise BadInput(f"--output: should be a prefix of file names, such as {output}train")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial files are removed
    terminal = console(stderr=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("", total=sum(path.stat().st_size for path in files if path.exists()))
        written = prepare_files(files, tokenizer, output, max_documents, field, partial(bar.advance, task))
    say(f"{written.documents:,} documents, {written.tokens:,} tokens ({written.token_type}): {output}.bin and .idx")


def index(words: Words = None) -> None:
    """Build the sample indices for a seed ahead of a job."""
    for folder in training.index(resolve(config_from(words))):
        say(folder)

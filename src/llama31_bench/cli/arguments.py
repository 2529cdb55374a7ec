"""The arguments that several commands share."""

from typing import Annotated

import typer

from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.schema import Config

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value]...",
        help="A YAML file or the name of a shipped config (default: demo), then overrides.",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def config_from(words: list[str] | None) -> Config:
    return load_config(*split_arguments(words or [], default="demo"))

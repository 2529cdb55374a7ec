"""Prints a line. Users' text is never read as markup."""

from rich.console import Console


def console(stderr: bool = False) -> Console:
    probe = Console(stderr=stderr)
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if probe.is_terminal else 200)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow", stderr=True)

"""Who races, at which settings, and in which environment."""

import argparse
import subprocess
import sys
from functools import cache
from pathlib import Path

from race import Entry

PEERS = ("transformers", "torchtitan", "litgpt")
_OTHER_PYTHONS = [str(Path(__file__).resolve().parents[1] / f".venv-{name}/bin/python") for name in ("peers", "nemo")]


def add_entry_options(parser: argparse.ArgumentParser, compile_scope: str) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for our entries; give them first")
    parser.add_argument("--only", nargs="+", choices=PEERS, default=PEERS, help="the peers to race")
    parser.add_argument("--quick", action="store_true", help="compile nothing, ours included: a check, not a result")
    parser.add_argument(
        "--compile",
        choices=("model", "layers"),
        default=compile_scope,
        help="compile the peers whole, or by layer, which starts sooner; torchtitan always goes by layer",
    )


@cache
def python_with(package: str) -> str | None:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    for python in (sys.executable, *_OTHER_PYTHONS):
        if Path(python).exists() and subprocess.run([python, "-c", probe], check=False).returncode == 0:
            return python
    return None


def our_entry(label: str, options: argparse.Namespace, *overrides: str, tolerance: float = 1e-4) -> Entry:
    words = [*overrides, *(["kernels.compile=false"] if options.quick else []), *options.overrides]
    return Entry(label, "ours", {"overrides": words}, tolerance=tolerance)


def nemo_entry() -> Entry:
    python = python_with("nemo")
    return Entry(
        "engine=nemo", "nemo", python=python or "", skipped="" if python else "not installed; see make test-nemo"
    )


def peer_entries(options: argparse.Namespace, tolerance: float = 1e-4) -> list[Entry]:
    """The compiled ones come first, since a time budget should cut the likely losers."""
    settings = [(peer, "compiled", {"compile": options.compile}) for peer in PEERS if not options.quick]
    settings += [(peer, "eager", {}) for peer in PEERS]
    settings += [("litgpt", "eager, chunked loss", {"chunked_loss": True})]
    entries = []
    for peer, name, setting in settings:
        if peer in options.only:
            python = python_with(peer)
            skipped = "" if python else "not installed; see benchmarks/setup_peers.sh"
            entries.append(Entry(f"{peer}, {name}", peer, setting, python or "", tolerance, skipped))
    return entries

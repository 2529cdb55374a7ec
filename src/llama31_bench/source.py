"""This project's source, with all that builds and launches it. A wheel holds the same files as a checkout."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).parent
_BESIDE = _PACKAGE / "project_files"  # in a checkout, links to the files at its top


def copy_source(destination: Path) -> None:
    """As the top of a checkout, which `docker build` and `pip install` accept."""
    shutil.copytree(_BESIDE, destination, dirs_exist_ok=True)
    shutil.copytree(_PACKAGE, destination / "src" / _PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (destination / "dockerignore").rename(destination / ".dockerignore")
    for script in (destination / "run.sub", *destination.glob("scripts/*.sh")):
        script.chmod(0o755)

"""Builds one submitter's folder of an official submission, and has the official checkers judge it."""

import filecmp
import gzip
import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from llama31_bench.config.hub import read_json_object
from llama31_bench.errors import BadInput
from llama31_bench.results.finding import run_folder_of
from llama31_bench.results.score import Score
from llama31_bench.results.system import describe_system
from llama31_bench.rules.checker import muted_root_logger
from llama31_bench.run_folder.log import Log

_SOURCE = Path(__file__).parents[1]
_BESIDE_THE_SOURCE = (
    "Dockerfile",
    "run.sub",
    "pyproject.toml",
    "constraints.txt",
    "constraints-nemo.txt",
    "README.md",
    "LICENSE",
    "callbacks.py",
    "pretrain_llama31.py",
    "config",
    "docs",
    "scripts",
)
_CLUTTER = shutil.ignore_patterns("__pycache__", ".git", ".venv*")


@dataclass(frozen=True)
class Package:
    errors: list[str]  # of the official checkers; with any, nothing was written
    system_file: Path
    blank_fields: list[str]


def refuse_trials(logs: list[Log]) -> None:
    """The open division may change the model, but not the data."""
    for log in logs:
        departures = str(log.value("rule_departures") or "")
        if "data.train" in departures or "data.validation" in departures:
            raise BadInput(f"{log.path}: is a demo, a rehearsal or another run that is not on the benchmark's data")


def package(result: Score, output: Path, system: str | None, implementation: Path | None) -> Package:
    """Adds to `output`, and keeps a system description that is there, so that it can be filled in and checked again."""
    logs, rules = [run.log for run in result.runs], result.rules
    system = re.sub(r"[^\w.-]+", "_", system or str(logs[0].value("submission_platform"))).strip("._")[:100] or "system"
    description, results = Path("systems", f"{system}.json"), Path("results", system, rules.name)
    if implementation and not implementation.is_dir():
        raise BadInput(f"--implementation: {implementation} is not a folder")
    fields = read_json_object(output / description) if (output / description).exists() else describe_system(logs[0])
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for folder in (description.parent, results):
            (tree / folder).mkdir(parents=True)
        (tree / description).write_text(json.dumps(fields, indent=4) + "\n")
        for number, log in enumerate(logs):
            with (gzip.open if log.path.suffix == ".gz" else open)(log.path, "rb") as source:
                (tree / results / f"result_{number}.txt").write_bytes(source.read())
        _refuse_other_results(tree / results, output / results)
        _copy_implementation(tree / "benchmarks" / rules.name / "implementations" / system, logs, implementation)
        errors = _official_errors(tree, rules.ruleset)
        if not errors:
            if not (tree / results / "scaling.json").exists():  # the checker writes one only for a factor above 1
                (tree / results / "scaling.json").write_text(json.dumps({"scaling_factor": 1.0}))
            shutil.copytree(tree, output, dirs_exist_ok=True, copy_function=_copy_unless_there)
    return Package(errors, output / description, [name for name, value in fields.items() if value == ""])


def _copy_unless_there(source: str, destination: str) -> None:
    if not Path(destination).exists():
        shutil.copy(source, destination)


def _refuse_other_results(new: Path, existing: Path) -> None:
    for path in existing.glob("result_*.txt"):
        if not (new / path.name).exists() or not filecmp.cmp(path, new / path.name, shallow=False):
            raise BadInput(f"--output: {path} is of another run; choose another folder or --system")


def _copy_implementation(destination: Path, logs: list[Log], implementation: Path | None) -> None:
    if implementation:
        shutil.copytree(implementation, destination, ignore=_CLUTTER)
        return
    shutil.copytree(_SOURCE, destination / "src" / _SOURCE.name, ignore=_CLUTTER)
    checkout = _SOURCE.parents[1]
    for path in (checkout / name for name in _BESIDE_THE_SOURCE if (checkout / "run.sub").exists()):
        if path.is_dir():
            shutil.copytree(path, destination / path.name, ignore=_CLUTTER)
        else:
            shutil.copy(path, destination)
    for number, log in enumerate(logs):
        if (folder := run_folder_of(log.path)) and folder.config.exists():
            shutil.copy(folder.config, destination / f"config_result_{number}.yaml")


def _official_errors(tree: Path, ruleset: str) -> list[str]:
    """Through its functions, since the package checker's command exits 0 whatever it finds."""
    from mlperf_logging.package_checker.package_checker import check_systems, check_training_result_files

    with muted_root_logger() as errors:
        try:
            passed = check_systems(str(tree), "training", ruleset)
            passed &= check_training_result_files(str(tree), "training", ruleset, True, False, False, False, False)
        except (KeyError, TypeError, ValueError, UnboundLocalError) as error:
            return [f"the official package checker crashes on this input: {error!r}"]
    return [] if passed else [error.replace(f"{tree}/", "") for error in errors]

"""A submission's `benchmarks/<benchmark>/`: the code that ran, and how to run it again on the system."""

import json
import shlex
import shutil
from pathlib import Path

import yaml

from llama31_bench.config.loading import dump_config, load_config
from llama31_bench.config.run import PRETRAINED_FOLDER
from llama31_bench.results.finding import run_folder_of
from llama31_bench.results.score import Score
from llama31_bench.rules.submissions import SCRIPTS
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


def copy_code(destination: Path, logs: list[Log], implementation: Path | None, output: Path) -> None:
    def clutter(folder: str, names: list[str]) -> list[str]:
        """The official repository checker rejects hidden files."""
        own = output.resolve()
        return [n for n in names if n.startswith(".") or n == "__pycache__" or Path(folder, n).resolve() == own]

    if implementation:
        shutil.copytree(implementation, destination, ignore=clutter)
    else:
        shutil.copytree(_SOURCE, destination / "src" / _SOURCE.name, ignore=clutter)
        checkout = _SOURCE.parents[1]
        for path in (checkout / name for name in _BESIDE_THE_SOURCE if (checkout / "run.sub").exists()):
            if path.is_dir():
                shutil.copytree(path, destination / path.name, ignore=clutter)
            else:
                shutil.copy(path, destination)
    for number, log in enumerate(logs):
        if (folder := run_folder_of(log.path)) and folder.config.exists():
            shutil.copy(folder.config, destination / f"config_result_{number}.yaml")


def write_instructions(folder: Path, code: Path, result: Score, is_ours: bool) -> None:
    """`folder` is the system's. Of other code, only its own README and scripts can be given."""
    log, run_folder = result.scored[0].log, run_folder_of(result.scored[0].log.path)
    config = config_name(log)
    files = {f"{folder.name}_{code.name}.json": _model_info(result)}
    if config and run_folder and run_folder.config.exists():
        files[config] = _portable(run_folder.config)
        if is_ours:
            nodes = load_config(run_folder.config).cluster.nodes or 1
            files |= _scripts(result, code.name, config, nodes) | {"README.md": _readme(result, code.name, config)}
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", errors="replace")
        (folder / name).chmod(0o755 if name in SCRIPTS else 0o644)
    for name in ("README.md", *SCRIPTS) if not is_ours else ():
        if (code / name).is_file():
            shutil.copy(code / name, folder)


def missing_files(folder: Path, code: Path, log: Log, is_ours: bool) -> list[str]:
    missing = [f"{folder / name} is missing" for name in ("README.md", *SCRIPTS) if not (folder / name).is_file()]
    if is_ours and not (code / "run.sub").exists():
        missing.append(f"{code} lacks the Dockerfile, run.sub and the scripts; run `package` from a checkout")
    if (config := config_name(log)) and not any(p.name == config for each in (folder, code) for p in each.rglob("*")):
        missing.append(f"{folder / config} is missing, which the logs name as config_filename")
    return missing


def config_name(log: Log) -> str:
    return Path(str(log.value("config_filename") or "")).name.replace(" ", "_").lstrip(".")


def _portable(path: Path) -> str:
    """For any seed, and with the data wherever `data.root` says."""
    values = yaml.safe_load(dump_config(load_config(path)))
    data, checkpoint = values["data"], values["checkpoint"]
    root = f"{data['root']}/"
    values.update(output_dir=None, seed=None)
    data.update(
        train=[name.removeprefix(root) for name in data["train"]], validation=data["validation"].removeprefix(root)
    )
    data.update(root=".", index_dir=None, tokenizer=None)
    checkpoint.update(dir=None, initial=checkpoint["initial"] and f"${{data.root}}/{PRETRAINED_FOLDER}")
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _model_info(result: Score) -> str:
    log = result.scored[0].log
    info = {
        "starting_weights_filename": "MLCommons's Llama 3.1 405B checkpoint" if result.rules.pretrained else "none",
        "weight_transformations": "none",
        "weight_data_types": str(log.value("lowest_numerical_precision_in_linear") or ""),
        "input_data_types": "integer tokens",
        "retraining": "no",
        "notes": "",
    }
    return json.dumps(info, indent=4) + "\n"


def _scripts(result: Score, code: str, config: str, nodes: int) -> dict[str, str]:
    head = '#!/usr/bin/env bash\nset -euo pipefail\nhere=$(dirname -- "$(realpath -- "$0")")\n'
    head += f'code="$here"/../implementations/{shlex.quote(code)}\n'
    setup, start = 'docker build --tag llama31-bench "$code"\n', '"$code/scripts/run_with_docker.sh"'
    image = "llama31-bench"
    if nodes > 1:
        image, start = "$PWD/llama31-bench.sqsh", f'sbatch --wait --nodes={nodes} "$@" "$code/run.sub"'
        setup += "enroot import --output llama31-bench.sqsh dockerd://llama31-bench\n"
    run = f'export CONFIG="$here"/{shlex.quote(config)} CONT=${{CONT:-{image}}} NEXP=${{NEXP:-{result.rules.runs}}}\n'
    download = f'"$code/scripts/download_data.sh" --needed {result.rules.name} "${{DATADIR:?}}"\n'
    return dict(zip(SCRIPTS, (head + setup, head + download, f"{head}{run}{start}\n"), strict=True))


def _readme(result: Score, code: str, config: str) -> str:
    rules = result.rules
    weights = f"\nPut MLCommons's checkpoint in `$DATADIR/{PRETRAINED_FOLDER}` before the last step.\n"
    notes = [*result.warnings, *result.failed_attempts]
    if any(run.log.is_coloured for run in result.scored):
        notes.append("a terminal's colour codes were removed from the logs")
    return (
        f"# {rules.name}, MLPerf Training {rules.ruleset}\n\n"
        f"The code is llama31-bench, in `../implementations/{code}`, whose `docs/` describe the model, the optimizer, "
        f"the data order and the evaluation. `{config}` has every setting.\n\n"
        "```sh\nexport DATADIR=/path/to/data LOGDIR=/path/to/logs\n"
        "./setup.sh\n./init_datasets.sh\n./run_and_time.sh\n```\n"
        + (weights if rules.pretrained else "")
        + ("\n## Notes on the runs\n\n" + "".join(f"- {note}\n" for note in notes) if notes else "")
    )

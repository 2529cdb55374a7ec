"""What `run.sub` was asked to do, from its variables and its words."""

import os
from dataclasses import dataclass
from pathlib import Path

from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.reference import Translation, from_variables
from llama31_bench.config.run import absolute
from llama31_bench.config.schema import Config
from llama31_bench.errors import BadInput


@dataclass(frozen=True)
class Job:
    folder: Path
    id: str
    nodes: list[str]
    source: str
    overrides: list[str]
    reference: Translation

    def config(self, number: int, seed: int | None = None) -> Config:
        """Of experiment `number`."""
        own = [f"output_dir={self.run_folder(number)}", *([] if seed is None else [f"seed={seed}"])]
        config = load_config(self.source, self.overrides + own)
        if (wanted := config.cluster.nodes or len(self.nodes)) != len(self.nodes):
            raise BadInput(
                f"cluster.nodes: the configuration is for {wanted} node(s), and the allocation has {len(self.nodes)}; "
                f"submit with `sbatch -N {wanted}`, or add cluster.nodes={len(self.nodes)}"
            )
        cluster = {"nodes": wanted, "devices_per_node": config.cluster.devices_per_node or 1}
        return config.model_copy(update={"cluster": config.cluster.model_copy(update=cluster)})

    def run_folder(self, number: int) -> Path:
        return self.folder / f"run_{number}"

    @property
    def refusal(self) -> Path:
        """A rank that meets bad input leaves its message here, since srun does not pass on a rank's exit status."""
        return self.folder / ".refused"


def current_job(words: list[str]) -> Job:
    """The words outrank the variables, which outrank CONFIG."""
    if not all(os.environ.get(name) for name in ("LOGDIR", "JOB_NODES", "SLURM_JOB_ID")):
        raise BadInput("`job` is the inside of run.sub; use `sbatch run.sub`")
    reference = from_variables()
    source, overrides = split_arguments(words, os.environ.get("CONFIG") or reference.base_config or "")
    if not source:
        raise BadInput("CONFIG is not set; it is a YAML file, or a shipped config such as llama31_8b_h100_1x8")
    data = os.environ.get("DATADIR")
    for name, path in (("DATADIR", data), ("PREPROCESSED_PATH", reference.given.get("PREPROCESSED_PATH"))):
        if path and not Path(path).is_dir():
            raise BadInput(f"{name}: {path} is not a folder")
    return Job(
        folder=absolute(os.environ["LOGDIR"]),
        id=os.environ["SLURM_JOB_ID"],
        nodes=os.environ["JOB_NODES"].split(","),
        source=source,
        overrides=[*reference.overrides, *([f"data.root={data}"] if data else []), *overrides],
        reference=reference,
    )

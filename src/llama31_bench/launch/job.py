"""A set of experiments, as `run.sub`, `run_with_docker.sh` or `--num_exps` asks for it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from llama31_bench.config.loading import load_config, split_arguments
from llama31_bench.config.reference import Translation, from_variables
from llama31_bench.config.run import Run, absolute, resolve
from llama31_bench.config.schema import Config
from llama31_bench.errors import BadInput
from llama31_bench.launch.failures import is_bad_input
from llama31_bench.results.check import Verdict, check
from llama31_bench.results.finding import read_run
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.job_record import JobRecord


@dataclass(frozen=True)
class Job:
    folder: Path
    source: str
    overrides: list[str]
    reference: Translation
    id: str = field(default_factory=lambda: f"{time.time():.3f}")
    nodes: list[str] = field(default_factory=list)  # Slurm's

    def run(self, number: int, seed: int | None = None) -> Run:
        """Of experiment `number`."""
        own = [f"output_dir={self.run_folder(number).path}", *([] if seed is None else [f"seed={seed}"])]
        config, nodes = self.config(*own), len(self.nodes)
        if nodes and (wanted := config.cluster.nodes) != nodes:
            raise BadInput(
                f"cluster.nodes: the configuration is for {wanted} node(s), and the allocation has {nodes}; "
                f"submit with `sbatch -N {wanted}`, or add cluster.nodes={nodes}"
            )
        return resolve(config)

    def config(self, *overrides: str) -> Config:
        """For the allocation's nodes, unless it names a number."""
        config = load_config(self.source, [*self.overrides, *overrides])
        cluster = config.cluster.model_copy(update={"nodes": config.cluster.nodes or len(self.nodes) or None})
        return config.model_copy(update={"cluster": cluster})

    def run_folder(self, number: int) -> RunFolder:
        return RunFolder(self.folder / f"run_{number}")

    def result(self, number: int) -> Path:
        return self.folder / f"result_{number}.txt"

    def verdict(self, number: int) -> Verdict:
        return check(read_run(self.result(number)))

    def read_record(self) -> JobRecord:
        return JobRecord.read(self.folder)

    @property
    def refusal(self) -> Path:
        return self.folder / ".refused"

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        """Leaves the message of any bad input for the job's next step, since srun hides a rank's exit status."""
        try:
            yield
        except (BadInput, OSError) as error:
            if is_bad_input(error):
                self.refusal.write_text(str(error))
            raise


def job_from_variables(words: list[str]) -> Job:
    """The words outrank the variables, which outrank CONFIG."""
    name = os.environ.get("JOB_ID") if "JOB_NODES" not in os.environ else os.environ.get("SLURM_JOB_ID")
    if not (name and os.environ.get("LOGDIR")):
        raise BadInput("`job` is the inside of run.sub; use `sbatch run.sub`")
    reference = from_variables()
    source, overrides = split_arguments(words, os.environ.get("CONFIG") or reference.base_config or "")
    if not source:
        raise BadInput("CONFIG is not set; it is a YAML file, or a shipped config such as llama31_8b_h100_1x8")
    data = os.environ.get("DATADIR")
    for key, path in (("DATADIR", data), ("PREPROCESSED_PATH", reference.given.get("PREPROCESSED_PATH"))):
        if path and not Path(path).is_dir():
            raise BadInput(f"{key}: {path} is not a folder")
    overrides = [*reference.overrides, *([f"data.root={data}"] if data else []), *overrides]
    nodes = os.environ.get("JOB_NODES", "").replace(",", " ").split()
    return Job(absolute(os.environ["LOGDIR"]), source, overrides, reference, name, nodes)

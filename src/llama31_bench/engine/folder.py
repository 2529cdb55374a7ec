"""Takes a run folder for one job."""

import errno
import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from llama31_bench import atomic
from llama31_bench.config.loading import dump_config, load_config
from llama31_bench.config.run import Run
from llama31_bench.errors import BadInput
from llama31_bench.results.folder import RunFolder
from llama31_bench.results.log import read_log


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so a crash leaves none behind."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"output_dir: another job is running in {folder.path}") from None
        except OSError as error:
            if error.errno != errno.ENOSYS:  # Lustre mounted without `flock` has no locks to give
                raise
        yield


def refuse_finished(folder: RunFolder) -> None:
    if folder.log.exists() and (status := read_log(folder.log).status):
        raise BadInput(f"output_dir: {folder.path} holds a finished run ({status}); choose another output_dir")


def with_seed(run: Run) -> Run:
    """The configured seed, else the one that an earlier job in this folder drew, else a new one."""
    folder, seed = RunFolder(run.output_dir), run.seed
    if seed is None and folder.config.exists():
        seed = load_config(folder.config).seed
    return run.with_seed(secrets.randbits(31) if seed is None else seed)


def begin_afresh(run: Run) -> None:
    """What an earlier attempt left stays beside the new files, as `mllog.attempt1.txt` and so on."""
    folder = RunFolder(run.output_dir)
    files = (folder.summary, folder.metrics, folder.config, folder.log)
    for attempt in count(1):
        kept = {path: path.with_suffix(f".attempt{attempt}{path.suffix}") for path in files}
        if not any(path.exists() for path in kept.values()):
            break
    for path in files:
        if path.exists():
            path.rename(kept[path])
    atomic.write_text(folder.config, dump_config(run.resolved_config()))
    folder.metrics.touch()

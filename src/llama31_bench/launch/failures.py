"""Turns the errors that a user can act on into one message and an exit status."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from llama31_bench.config.placement import this_host
from llama31_bench.console import say
from llama31_bench.errors import BadInput, Exit, RankKilled, ReportedByRankZero, RunFailed
from llama31_bench.run_folder.failures import Failure
from llama31_bench.run_folder.folder import RunFolder

OUT_OF_MEMORY = "out of memory"
EXPECTED = (BadInput, RunFailed, OSError, ReportedByRankZero)
_UNUSABLE_PATH = {
    errno.ENOENT,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EROFS,
    errno.ENAMETOOLONG,
}


def report(error: Exception) -> Exit:
    if isinstance(error, ReportedByRankZero):
        return Exit.BAD_INPUT
    message = str(error).replace("\n", "\n  ")
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or message
    say(f"error: {message}", "red", stderr=True)
    return Exit.BAD_INPUT if is_bad_input(error) else Exit.CRASHED


@contextmanager
def noting_kills(folder: RunFolder) -> Iterator[None]:
    """For a rank that this process started, and that had no time for a note of its own."""
    try:
        yield
    except RankKilled as error:
        message = f"was killed by {error.signal}"
        Failure(rank=error.rank, host=this_host(), cause="signal", message=message).leave_in(folder.ranks)
        raise


def is_bad_input(error: Exception) -> bool:
    return isinstance(error, BadInput) or (isinstance(error, OSError) and error.errno in _UNUSABLE_PATH)

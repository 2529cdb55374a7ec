"""Turns the errors that a user can act on into one message and an exit status."""

import errno

from llama31_bench.console import say
from llama31_bench.errors import BadInput, Exit, ReportedByRankZero, RunFailed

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


def is_bad_input(error: Exception) -> bool:
    return isinstance(error, BadInput) or (isinstance(error, OSError) and error.errno in _UNUSABLE_PATH)

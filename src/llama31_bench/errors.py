"""The errors that end a command with one message, and the exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    CRASHED = 1
    BAD_INPUT = 2
    NO = 3
    PAUSED = 75  # EX_TEMPFAIL


class BadInput(Exception):
    """Something that the user gave cannot be used. The message names the key, or the file and line."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)


class ReportedByRankZero(Exception):
    """Ends one of the other ranks, silently, for bad input that rank 0 names."""


class RunFailed(RuntimeError):
    """A run could not go on, for a cause that the message names in full. Running it again may work."""


class RankKilled(RunFailed):
    def __init__(self, rank: int, signal: str) -> None:
        super().__init__(f"rank {rank} was killed by {signal}")
        self.rank, self.signal = rank, signal

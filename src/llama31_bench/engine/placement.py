"""Which rank this process is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0

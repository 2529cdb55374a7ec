"""Leaves what `status` reads: each rank's host, a heartbeat, and a note from a rank that fails."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch.distributed as dist

from llama31_bench.config.placement import this_host
from llama31_bench.engine.distributed import from_all_ranks, on_rank_zero
from llama31_bench.errors import BadInput, ReportedByRankZero, RunFailed
from llama31_bench.run_folder.failures import from_error, write_hosts
from llama31_bench.run_folder.folder import RunFolder
from llama31_bench.run_folder.heartbeat import beating


@contextmanager
def tracked(folder: RunFolder) -> Iterator[None]:
    rank, hosts = dist.get_rank(), from_all_ranks(this_host())
    on_rank_zero(lambda: write_hosts(folder.ranks, hosts))
    try:
        with beating(folder.heartbeat) if rank == 0 else nullcontext():
            yield
    except ReportedByRankZero:
        raise
    except Exception as error:
        explained = isinstance(error, BadInput | RunFailed)
        text = str(error) if explained else "".join(traceback.format_exception_only(error))
        stack = [] if explained else "".join(traceback.format_tb(error.__traceback__)).splitlines()
        (note := from_error(rank, this_host(), text, stack)).leave_in(folder.ranks)
        if note.waited:  # its traceback would only bury that of the rank at fault
            raise RunFailed(f"{note}\n`llama31-bench status` on {folder.path} names the first that failed") from None
        raise

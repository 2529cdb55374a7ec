"""Faults and spies, planted in a forked `train` before it starts its ranks."""

import os
import signal
import sys
import time
from functools import wraps
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import torch
import torch.distributed as dist


def before_on_last_rank(where, action):
    """`where` is such as `engine.module:Pretraining.training_step`."""
    module, _, path = f"llama31_bench.{where}".partition(":")
    inner, _, name = path.rpartition(".")
    owner = resolve_name(f"{module}:{inner}") if inner else import_module(module)
    real = getattr(owner, name)

    @wraps(real)
    def planted(*arguments, **options):
        if dist.get_rank() == dist.get_world_size() - 1:
            action()
        return real(*arguments, **options)

    setattr(owner, name, planted)


def compile_nothing():
    """Megatron's small fused functions, which each rank would build anew for each layout. One rank's test has them."""
    torch.compiler.set_stance("force_eager")


def stuck_on_purpose():
    Path("hanging").touch()
    time.sleep(600)


def hang_last_rank(where):
    before_on_last_rank(where, stuck_on_purpose)


def signal_last_rank_as_it_loads():
    before_on_last_rank("engine.state:TrainingState.resume", lambda: os.kill(os.getpid(), signal.SIGUSR1))


def note_who_looks_at_files():
    """Each look at a file's size, at a folder's entries or at a manifest becomes a line of `looked.txt`."""
    notes = os.open("looked.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(how, path):
        if dist.is_initialized():
            os.write(notes, f"{dist.get_rank()} {how} {path}\n".encode())

    def stat(path, real=os.stat, **options):
        note("stat", path)
        return real(path, **options)

    os.stat = stat
    sys.addaudithook(lambda event, args: event in ("open", "os.listdir", "os.scandir") and note(event, args[0]))

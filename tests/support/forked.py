"""Runs the command line in a process of its own, without paying for the libraries' imports each time."""

import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

from llama31_bench.cli.app import main
from llama31_bench.cli.output import quiet_libraries

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["llama31_bench.engine.train", "llama31_bench.engine.nemo.fit"])


def forked(*arguments, timeout=300):
    """For the CPU only. What the libraries print as they are imported is not seen: `in_subprocess` sees that."""
    with warnings.catch_warnings():
        quiet_libraries()  # torch reads its log level from the environment at import
    logging.disable(logging.NOTSET)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _SERVER.Process(target=_main, args=(list(map(str, arguments)), dict(os.environ), outputs))
        process.start()
        process.join(timeout)
        status = process.exitcode
        process.kill()
        process.join()
        assert status is not None, "timed out"
        return SimpleNamespace(returncode=status, stdout=outputs[0].read_text(), stderr=outputs[1].read_text())


def _main(arguments, environment, outputs):
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    main(arguments)

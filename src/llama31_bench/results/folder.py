"""An alias of `run_folder.folder`."""

from llama31_bench.run_folder.folder import *  # noqa: F403

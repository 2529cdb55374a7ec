"""An alias of `run_folder.log`."""

from llama31_bench.run_folder.log import *  # noqa: F403

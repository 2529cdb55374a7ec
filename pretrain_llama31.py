"""The same as `llama31-bench train`."""

import sys

from llama31_bench.cli.app import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

"""A whole training step of the 22 M model on the CPU, beside its peers."""

import argparse
import tempfile

from transformers import LlamaConfig, LlamaForCausalLM

from llama31_bench.config.hugging_face import describe
from llama31_bench.rules.shapes import PRESETS

from race import Entry, race, show


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    shape = PRESETS["22m"]
    with tempfile.TemporaryDirectory() as weights:
        LlamaForCausalLM(LlamaConfig(**describe(shape))).save_pretrained(weights)
        job = {"weights": weights, "device": "cpu", "sequence": 1024, "batch": 2, "micro_batch": 1}
        ours = Entry("llama31-bench", "ours")
        entries = [Entry("transformers", "transformers"), ours]
        race(entries, job, options.rounds, tolerance=1e-4)
        show(entries, ours, 2048, shape.flops_per_token(1024))


if __name__ == "__main__":
    main()

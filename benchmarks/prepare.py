"""Times `prepare` beside bare batched `tokenizers`, and measures its memory.

python benchmarks/prepare.py --megabytes 1000
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from llama31_bench.data.tokenizer import load_tokenizer


def write_corpus(path: Path, size: int) -> None:
    """Documents of C4's mean size, some 2 kB, from the English of Python's language reference."""
    sentences = " ".join(" ".join(topics.values()).split()).split(". ")
    draw = random.Random(0)
    with path.open("w") as file:
        while size > 0:
            size -= file.write(json.dumps({"text": ". ".join(draw.choices(sentences, k=draw.randint(1, 24)))}) + "\n")


def time_prepare(path: Path, tokenizer: str) -> tuple[float, int]:
    """Seconds and peak resident bytes of the whole command."""
    began = time.perf_counter()
    command = ["-m", "llama31_bench", "prepare", path, "--tokenizer", tokenizer, "--output", path.with_name("tokens")]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command]).pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def time_tokenizers(path: Path, name: str) -> float:
    """Seconds inside the tokenizer alone: reading and parsing are not counted, and nothing is written."""
    tokenizer, seconds = load_tokenizer(name, "--tokenizer"), 0.0
    with path.open() as file:
        while lines := file.readlines(2**21):
            texts = [json.loads(line)["text"] for line in lines]
            began = time.perf_counter()
            tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.perf_counter() - began
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.json")
        write_corpus(path, options.megabytes * 10**6)
        ours, peak = time_prepare(path, options.tokenizer)
        bare = time_tokenizers(path, options.tokenizer)
    print(f"prepare     {options.megabytes / ours:6.2f} MB/s, peak memory {peak / 1e6:.0f} MB")
    print(f"tokenizers  {options.megabytes / bare:6.2f} MB/s")
    print(f"ratio       {bare / ours:6.2f}")


if __name__ == "__main__":
    main()

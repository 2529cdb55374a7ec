"""`data.train`: prefixes, or Megatron's blend of a weight before each prefix."""

import math
import re
from collections.abc import Sequence

from llama31_bench.errors import BadInput


def read_blend(words: Sequence[str]) -> tuple[list[str], tuple[float, ...] | None]:
    """The prefixes, and their shares unless all are equal. A list of numbers alone is one of prefixes."""
    numbers = [bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word)) for word in words]
    if len(set(numbers)) == 1:
        return list(words), None
    if numbers != [True, False] * (len(words) // 2):
        raise BadInput(
            "data.train: a blend has a weight before each prefix, as in [0.3, a, 0.7, b]; "
            f"write a prefix that is a number as ./{words[numbers.index(True)]}"
        )
    weights = [float(word) for word in words[::2]]
    if min(weights) <= 0 or math.isinf(sum(weights)):
        raise BadInput(f"data.train: each weight should be a number above 0 (got {', '.join(words[::2]):.80})")
    return list(words[1::2]), tuple(weight / sum(weights) for weight in weights) if len(set(weights)) > 1 else None

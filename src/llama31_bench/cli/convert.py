"""`convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llama31_bench.compat.libraries import hide_gpu_libraries
from llama31_bench.console import say, warn


class Format(StrEnum):
    hf = "hf"
    nemo = "nemo"


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def convert(
    source: Annotated[str, typer.Argument(help="A Hugging Face folder or hub name, a NeMo folder, or a run folder.")],
    destination: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    to: Annotated[Format, typer.Option()],
    dtype: Annotated[Dtype | None, typer.Option(help="By default, as stored.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="The tokenizer to include, if the source has none.")] = None,
) -> None:
    """Convert weights between Hugging Face and NeMo. From a run folder, its newest checkpoint."""
    hide_gpu_libraries()  # a checkpoint's pickles can import Megatron-Core

    from llama31_bench.checkpoint.convert import convert as convert_weights

    converted = convert_weights(source, destination, to, dtype, tokenizer)
    say(f"{converted.parameters:,} parameters from {converted.source} are in {destination}")
    if to == Format.hf and not converted.has_tokenizer:
        warn("the source names no tokenizer, so the export has none; --tokenizer adds one")
    elif to == Format.hf and not converted.can_stop:
        warn("neither the source nor its tokenizer names an EOS token, so generation stops only at its length limit")

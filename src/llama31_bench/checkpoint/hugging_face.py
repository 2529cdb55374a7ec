"""Hugging Face Llama weights in safetensors, read a slice at a time."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from llama31_bench.checkpoint import weights as w
from llama31_bench.checkpoint.weights import Name, Region, overlap, shifted, tensor_sizes
from llama31_bench.config.hub import read_json_object
from llama31_bench.errors import BadInput
from llama31_bench.rules.shapes import ModelShape

INDEX_FILE = "model.safetensors.index.json"
_WHOLE = {
    w.EMBEDDING: "model.embed_tokens",
    w.OUTPUT: "lm_head",
    w.FINAL_NORM: "model.norm",
    w.ATTENTION_NORM: "input_layernorm",
    w.PROJECTION: "self_attn.o_proj",
    w.MLP_NORM: "post_attention_layernorm",
    w.DOWN: "mlp.down_proj",
}


class Rows(NamedTuple):
    """A run of rows of a Megatron tensor, and where it starts in a Hugging Face tensor."""

    ours: slice
    tensor: str
    start: int


def row_map(shape: ModelShape, name: Name, rows: int) -> list[Rows]:
    """In Megatron's order, which within each Hugging Face tensor is that tensor's order too."""
    if name.key == w.QKV:
        heads = {"q": shape.heads // shape.kv_heads, "k": 1, "v": 1}
        runs = [
            (f"self_attn.{part}_proj", group * count * shape.head_size, count * shape.head_size)
            for group in range(shape.kv_heads)
            for part, count in heads.items()
        ]
    elif name.key == w.GATE_AND_UP:
        runs = [("mlp.gate_proj", 0, shape.ffn_size), ("mlp.up_proj", 0, shape.ffn_size)]
    else:
        runs = [(_WHOLE[name.key], 0, rows)]
    prefix, mapped, position = "" if name.layer is None else f"model.layers.{name.layer}.", [], 0
    for tensor, start, count in runs:
        mapped.append(Rows(slice(position, position + count), f"{prefix}{tensor}.weight", start))
        position += count
    return mapped


def stored_sizes(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    return {
        run.tensor: (run.start + run.ours.stop - run.ours.start, *size[1:])  # a tensor's last run gives its length
        for name, size in tensor_sizes(shape).items()
        for run in row_map(shape, name, size[0])
    }


class HuggingFaceWeights:
    def __init__(self, folder: Path, shape: ModelShape) -> None:
        """Checks from the files' headers that they hold a whole model of `shape`."""
        self.shape, self._sizes = shape, tensor_sizes(shape)
        self._files: dict[str, Path] = {}
        found: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    slices = {tensor: file.get_slice(tensor) for tensor in list(file.keys())}
                    found |= {tensor: (tuple(part.get_shape()), part.get_dtype()) for tensor, part in slices.items()}
                    self._files |= dict.fromkeys(slices, path)
            except (SafetensorError, OSError) as error:
                raise BadInput(f"{path}: missing, truncated or not safetensors ({error})") from None
        for tensor, size in stored_sizes(shape).items():
            if tensor not in found:
                raise BadInput(f"{folder}: the weights lack {tensor}")
            if found[tensor][0] != size:
                raise BadInput(f"{folder}: {tensor} has the shape {found[tensor][0]}, and config.json implies {size}")
            if found[tensor][1] not in ("F32", "BF16", "F16"):
                raise BadInput(f"{folder}: {tensor} is quantized ({found[tensor][1]}); use the unquantized model")

    def read(self, name: Name, region: Region) -> torch.Tensor:
        parts = []
        for run in row_map(self.shape, name, self._sizes[name][0]):
            if rows := overlap(run.ours, region[0]):
                with safe_open(self._files[run.tensor], "pt") as file:  # closed again, or its pages would add up
                    parts.append(file.get_slice(run.tensor)[(shifted(rows, run.start - run.ours.start), *region[1:])])
        return torch.cat(parts)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX_FILE).is_file():
        return [
            folder / file for file in sorted(set(read_json_object(folder / INDEX_FILE).get("weight_map", {}).values()))
        ]
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    raise BadInput(f"{folder}: holds neither model.safetensors nor {INDEX_FILE}; only safetensors weights are read")

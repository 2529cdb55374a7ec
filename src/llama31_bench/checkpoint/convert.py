"""Converts weights between Hugging Face and NeMo, one tensor at a time, on a CPU."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch

from llama31_bench.atomic import staged
from llama31_bench.checkpoint.hugging_face import HuggingFaceWeights, write_safetensors
from llama31_bench.checkpoint.initial import open_weights
from llama31_bench.checkpoint.nemo import NemoWeights, empty_extra_states, weight_shard
from llama31_bench.checkpoint.torch_dist import write_file, write_metadata
from llama31_bench.checkpoint.weights import EMBEDDING, Name, tensor_sizes, whole
from llama31_bench.config import hugging_face, nemo
from llama31_bench.config.hub import is_hub_name, local_folder, read_json_object
from llama31_bench.console import warn
from llama31_bench.data.tokenizer import BYTES, load_tokenizer
from llama31_bench.errors import BadInput
from llama31_bench.run_folder import checkpoints
from llama31_bench.run_folder.folder import RunFolder

_COMPANIONS = "context/nemo_tokenizer"  # where NeMo keeps a model's Hugging Face tokenizer
_COMPANION_FILES = ["tokenizer*", "special_tokens_map.json", "chat_template.*", "generation_config.json", "config.json"]
_KEPT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")


@dataclass(frozen=True)
class Converted:
    source: str
    parameters: int
    has_tokenizer: bool


def convert(source: str, destination: Path, to: str, dtype: str | None, tokenizer: str | None) -> Converted:
    """`dtype` is such as bf16 or bfloat16. Without one, each tensor keeps its own."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise BadInput(f"{destination}: exists already; choose a new or empty folder")
    source, companions = _find_source(source)
    weights = open_weights(source, "SOURCE")
    wanted = getattr(torch, dtype.replace("fp", "float").replace("bf16", "bfloat16")) if dtype else None
    dtypes = {name: wanted or weights.dtype_of(name) for name in tensor_sizes(weights.shape)}
    with staged(destination.resolve()) as folder:
        beside = folder if to == "hf" else folder / _COMPANIONS
        beside.mkdir(parents=True)
        for name in [*companions, *([tokenizer] if tokenizer else [])]:
            _copy_companions(name, beside, required=name == tokenizer)
        has_tokenizer = any(beside.glob("tokenizer.*"))
        (_write_hugging_face if to == "hf" else _write_nemo)(folder, weights, dtypes)
    return Converted(source, weights.shape.parameters, has_tokenizer)


def _find_source(source: str) -> tuple[str, list[str]]:
    """The weights, and the places that may have their tokenizer, the best last."""
    folder = RunFolder(Path(source))
    if (folder.path / checkpoints.MANIFEST).exists():
        candidates = [folder.path]
    elif folder.config.exists() or folder.checkpoints.exists():
        candidates = folder.saved_checkpoints()
    else:
        return source, [source]
    for checkpoint in candidates:
        manifest = checkpoints.read_manifest(checkpoint)
        if (damage := checkpoints.find_damage(checkpoint, manifest)) or not manifest:
            warn(f"{checkpoint} is damaged: {damage}")
            continue
        named = (manifest.config["checkpoint"]["initial"], manifest.config["data"]["tokenizer"])
        return str(checkpoint), [name for name in named if name]
    raise BadInput(f"{source}: has no whole checkpoint; checkpoint.at_end=true makes a run leave one")


def _copy_companions(name: str, destination: Path, required: bool) -> None:
    if name == BYTES or Path(name).is_file():
        load_tokenizer(name, "--tokenizer").save(str(destination / "tokenizer.json"))
        (destination / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    elif required or Path(name).is_dir() or is_hub_name(name):
        folder = local_folder(name, _COMPANION_FILES, "--tokenizer")
        folder = folder / _COMPANIONS if (folder / _COMPANIONS).is_dir() else folder
        for path in chain.from_iterable(map(folder.glob, _COMPANION_FILES)):
            if path.is_file():
                shutil.copyfile(path, destination / path.name)


def _tensors(
    weights: HuggingFaceWeights | NemoWeights, dtypes: dict[Name, torch.dtype]
) -> Iterator[tuple[Name, torch.Tensor]]:
    for name, size in tensor_sizes(weights.shape).items():
        yield name, weights.read(name, whole(size)).to(dtypes[name])


def _write_hugging_face(
    folder: Path, weights: HuggingFaceWeights | NemoWeights, dtypes: dict[Name, torch.dtype]
) -> None:
    path = folder / "config.json"
    earlier = read_json_object(path) if path.exists() else {}
    config = hugging_face.describe(weights.shape) | {key: earlier[key] for key in _KEPT_SETTINGS if key in earlier}
    config["torch_dtype"] = str(dtypes[Name(EMBEDDING)]).removeprefix("torch.")
    path.write_text(json.dumps(config, indent=2) + "\n")
    write_safetensors(folder, weights.shape, dtypes, _tensors(weights, dtypes))


def _write_nemo(folder: Path, weights: HuggingFaceWeights | NemoWeights, dtypes: dict[Name, torch.dtype]) -> None:
    shape = weights.shape
    shards = (
        weight_shard(shape, name, data.shape, whole(data.shape), data) for name, data in _tensors(weights, dtypes)
    )
    written = write_file(folder / "weights", 0, chain(shards, empty_extra_states(shape)))
    write_metadata(folder / "weights", [written], {})
    nemo.write_shape(folder, shape)

"""A model's shape to and from `context/model.yaml` in a NeMo folder."""

from pathlib import Path
from typing import Any

import yaml

from llama31_bench.config.loading import validate
from llama31_bench.errors import BadInput
from llama31_bench.rules.shapes import ModelShape

_FIELDS = {
    "layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "ffn_hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_query_groups",
    "vocab_size": "vocab_size",
    "head_size": "kv_channels",
    "norm_epsilon": "layernorm_epsilon",
    "rope_base": "rotary_base",
    "rope_factor": "scale_factor",
    "rope_low_frequency_factor": "low_freq_factor",
    "rope_high_frequency_factor": "high_freq_factor",
    "rope_original_context": "old_context_len",
    "tied_embeddings": "share_embeddings_and_output_weights",
}


def read_shape(folder: Path) -> dict[str, Any]:
    """The `model` keys that the folder gives. NeMo leaves out the vocabulary, which it takes from a tokenizer."""
    path = folder / "context" / "model.yaml"
    if not path.is_file():
        return {}
    try:
        stored = yaml.safe_load(path.read_bytes())["config"]
        values = validate({"model": {ours: stored.get(theirs) for ours, theirs in _FIELDS.items()}})
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError, BadInput) as error:
        raise BadInput(f"{path}: does not describe a Llama ({str(error).splitlines()[0]})") from None
    found = values.model.model_dump(exclude_none=True)
    if "hidden_size" in found and "heads" in found:
        found.setdefault("head_size", found["hidden_size"] // found["heads"])
    return found


def nemo_settings(shape: ModelShape) -> dict[str, Any]:
    """The arguments of NeMo's `Llama31Config`."""
    return {theirs: getattr(shape, ours) for ours, theirs in _FIELDS.items()}


def write_shape(folder: Path, shape: ModelShape) -> None:
    module = "nemo.collections.llm.gpt.model.llama"
    description = {
        "_target_": f"{module}.LlamaModel",
        "config": {"_target_": f"{module}.Llama31Config", **nemo_settings(shape)},
    }
    (folder / "context").mkdir(parents=True, exist_ok=True)
    (folder / "context" / "model.yaml").write_text(yaml.safe_dump(description))

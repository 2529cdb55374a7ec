"""Training steps of transformers, litgpt and torchtitan: their own models, losses and weight converters, our AdamW.

Weights and optimizer state are fp32. On a GPU the passes run under bf16 autocast, which is how each of the three does
mixed precision on one device.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

Step = Callable[[], torch.Tensor]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def token_rows(job: dict) -> np.ndarray:
    return np.random.default_rng(0).integers(_config(job)["vocab_size"], size=(job["batch"], job["sequence"] + 1))


def transformers(job: dict) -> Step:
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(job["weights"], attn_implementation="sdpa").to(job["device"]).float()

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    return _step(job, model, model.model.layers, lambda tokens: model(tokens, use_cache=False).logits, loss)


def litgpt(job: dict) -> Step:
    from litgpt import GPT, Config
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama
    from litgpt.utils import chunked_cross_entropy

    stored = _config(job)
    config = Config.from_name(
        "Llama-3.1-8B",  # for the architecture and RoPE, which all presets share
        block_size=job["sequence"],
        vocab_size=stored["vocab_size"],
        padded_vocab_size=stored["vocab_size"],
        n_layer=stored["num_hidden_layers"],
        n_embd=stored["hidden_size"],
        n_head=stored["num_attention_heads"],
        n_query_groups=stored["num_key_value_heads"],
        intermediate_size=stored["intermediate_size"],
    )
    with torch.device(job["device"]):
        model = GPT(config)
    state: dict[str, torch.Tensor] = {}
    copy_weights_hf_llama(config, {}, state, _tensors(job))
    model.load_state_dict(state)
    loss = chunked_cross_entropy if job.get("chunked_loss") else partial(chunked_cross_entropy, chunk_size=0)
    return _step(job, model, model.transformer.h, model, loss)


def torchtitan(job: dict) -> Step:
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.models.llama3 import Llama3StateDictAdapter, Transformer, TransformerModelArgs

    stored = _config(job)
    arguments = TransformerModelArgs(
        dim=stored["hidden_size"],
        n_layers=stored["num_hidden_layers"],
        n_heads=stored["num_attention_heads"],
        n_kv_heads=stored["num_key_value_heads"],
        vocab_size=stored["vocab_size"],
        multiple_of=stored["intermediate_size"],  # it has no FFN size, but rounds 8/3 × dim up to this
        rope_theta=stored["rope_theta"],
        max_seq_len=job["sequence"],
    )
    with torch.device(job["device"]):
        model = Transformer(arguments)
    model.load_state_dict(Llama3StateDictAdapter(arguments, None).from_hf(_tensors(job)))

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy_loss(logits, labels) / labels.numel()

    return _step(job | {"compile": job.get("compile") and "layers"}, model, model.layers.values(), model, loss)


def _config(job: dict) -> dict:
    return json.loads(Path(job["weights"], "config.json").read_text())


def _tensors(job: dict) -> dict[str, torch.Tensor]:
    return load_file(Path(job["weights"], "model.safetensors"))


def _step(job: dict, model: torch.nn.Module, layers: Iterable[torch.nn.Module], logits: Callable, loss: Loss) -> Step:
    model.train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, job["rate"], betas=(0.9, 0.95), eps=1e-5, fused=True)
    rows = torch.from_numpy(token_rows(job)).to(job["device"]).split(job["micro_batch"])
    micro_batches = [(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in rows]

    def forward(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return loss(logits(tokens), labels)

    if job.get("compile") == "model":
        forward = torch.compile(forward)
    elif job.get("compile") == "layers":
        loss = torch.compile(loss)
        for layer in layers:
            layer.compile()

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        total = 0
        for tokens, labels in micro_batches:
            with torch.autocast("cuda", torch.bfloat16, enabled=job["device"] == "cuda"):
                part = forward(tokens, labels) / len(micro_batches)
            part.backward()
            total += part.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return total

    return step

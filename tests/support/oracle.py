"""transformers' Llama with torch's AdamW, as the independent answer."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

# A short original context puts all three bands of Llama 3's scaling to work within 32 tokens.
SHORT_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save_llama(folder, max_shard_size="1GB", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    settings = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "initializer_range": 0.1,
        "max_position_embeddings": 131_072,
        "rope_parameters": dict(SHORT_ROPE),
    }
    llama = LlamaForCausalLM(LlamaConfig(**settings | overrides))
    for parameter in llama.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    llama.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return llama


def first_sequences(documents, count, length):
    joined = np.concatenate(documents)
    return torch.tensor(np.stack([joined[i * length : (i + 1) * length + 1] for i in range(count)]))


def loss_on(llama, rows):
    return F.cross_entropy(llama(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def train(llama, batches, rates):
    """Yields each step's loss and gradient norm."""
    groups = [
        {"params": [p for p in llama.parameters() if p.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    for rows, rate in zip(batches, rates, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = loss_on(llama, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        optimizer.step()
        yield loss.item(), norm.item()

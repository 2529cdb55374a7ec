"""The implementations that race.py times. Each reads the same Hugging Face folder and trains with the same AdamW.

Run by race.py as `contenders.py KIND JOB`: reports once it is warm, then once for each line of standard input.
"""

import contextlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

RATE = 1e-4
WARM_UP_STEPS = 3
STACK = contextlib.ExitStack()


def token_rows(job: dict) -> torch.Tensor:
    vocabulary = json.loads(Path(job["weights"], "config.json").read_text())["vocab_size"]
    rows = [np.random.default_rng(n).integers(vocabulary, size=job["sequence"] + 1) for n in range(job["batch"])]
    return torch.from_numpy(np.stack(rows)).to(job["device"])


def our_run(job: dict):
    from llama31_bench.config.loading import load_config
    from llama31_bench.config.run import resolve

    settings = {
        "checkpoint.initial": job["weights"],
        "device": job["device"],
        "data.sequence_length": job["sequence"],
        "batch.global_size": job["batch"],
        "batch.micro_size": job["micro_batch"],
        "optimizer.lr": RATE,
        "optimizer.end_lr": RATE,
        "optimizer.warmup_steps": 0,
        "seed": 0,
    }
    return resolve(
        load_config("demo", [f"{key}={value}" for key, value in settings.items()] + job.get("overrides", []))
    )


def ours(job: dict):
    from llama31_bench.checkpoint.initial import initial_weights
    from llama31_bench.data.batches import RandomSequences, Share, make_batch
    from llama31_bench.data.module import to_device
    from llama31_bench.engine.distributed import connected
    from llama31_bench.engine.megatron import MegatronLlama, start_model_parallelism
    from llama31_bench.engine.placement import Placement

    run = our_run(job)
    device = STACK.enter_context(connected(run, Placement()))
    start_model_parallelism(run)
    llama = MegatronLlama(run, initial_weights(run, device), device)
    batch = to_device(make_batch(run, RandomSequences(run), Share(), list(range(job["batch"]))), device)

    def step():
        loss = llama.forward_backward(batch)
        llama.optimizer.step()
        return loss

    return step


def plain_step(job: dict, model: torch.nn.Module, logits_of):
    """fp32 weights and fused AdamW; bf16 autocast on a GPU. `compile` also fuses the loss into the model."""
    model.to(job["device"]).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), eps=1e-5, fused=True)
    micro_batches = token_rows(job).split(job["micro_batch"])

    def loss_of(tokens, labels):
        with torch.autocast("cuda", torch.bfloat16, enabled=job["device"] == "cuda"):
            return F.cross_entropy(logits_of(tokens).flatten(0, 1).float(), labels.flatten())

    loss_of = torch.compile(loss_of) if job.get("compile") else loss_of

    def step():
        optimizer.zero_grad()
        total = 0
        for rows in micro_batches:
            loss = loss_of(rows[:, :-1], rows[:, 1:]) / len(micro_batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total

    return step


def transformers(job: dict):
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(job["weights"], attn_implementation="sdpa").float()
    return plain_step(job, model, lambda tokens: model(tokens, use_cache=False).logits)


def peak_gib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def report(**values) -> None:
    print("\nREPORT", json.dumps(values), flush=True)


def main() -> None:
    import psutil

    job = json.loads(sys.argv[2])
    step = globals()[sys.argv[1]](job)
    losses = [float(step())]
    start_seconds = time.time() - psutil.Process().create_time()
    report(losses=losses + [float(step()) for _ in range(WARM_UP_STEPS - 1)], start_seconds=start_seconds)
    for _ in sys.stdin:
        began = time.perf_counter()
        float(step())
        report(seconds=time.perf_counter() - began, peak_gib=peak_gib(job["device"]))


if __name__ == "__main__":
    main()

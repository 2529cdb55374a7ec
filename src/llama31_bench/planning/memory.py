"""The memory that a run needs on each device, and the size of its checkpoints."""

from dataclasses import dataclass

from llama31_bench.config.run import Run
from llama31_bench.planning.gpus import GIB, GPUS
from llama31_bench.planning.pipeline import PipelineRank, distinct_ranks, micro_batch_tokens, peak_in_flight
from llama31_bench.planning.stack import Stack, planned_stack

RUNTIME_BYTES = {"cuda": 3 * GIB, "cpu": GIB // 2}  # CUDA's context, NCCL and fragmentation; or Python and torch
RESIDENT_LAYERS = 2  # with offloading: the layer that runs, and the one that is being copied
GPU_LOGIT_TOKENS = 2048  # the torch kernels' chunk of logits
CPU_LOGITS = 2**24


@dataclass(frozen=True)
class Memory:
    """Bytes on one device at its peak."""

    pipeline_rank: int
    weights: float
    gradients: float
    optimizer: float
    activations: float  # saved for the backward pass
    logits: float
    overhead: float  # the runtime, and the temporaries of one layer's backward pass

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.state + self.activations + self.logits + self.overhead


def estimate_memory(run: Run) -> Memory:
    """On the pipeline rank that needs the most."""
    stack = planned_stack(run)
    return max((_rank_memory(run, stack, rank) for rank in distinct_ranks(run)), key=lambda memory: memory.total)


def fits_gpu(run: Run, memory: Memory) -> bool:
    return memory.total <= GPUS[run.config.cluster.gpu].memory_gib * GIB


def checkpoint_bytes(run: Run) -> int:
    stack = planned_stack(run)
    return run.shape.parameters * (stack.value_bytes + stack.optimizer_bytes)


def layer_activations(run: Run, stack: Stack) -> tuple[float, float]:
    """The bytes that a micro-batch leaves on one device in a plain layer, and in a recomputed one."""
    shape, kept = run.shape, set(stack.kernels.kept)
    hidden, attended = shape.hidden_size, shape.heads * shape.head_size
    values = 2 * hidden + shape.qkv_size + attended + 2 * shape.ffn_size
    # Outside FP8, the projection's input is the very tensor that attention saves.
    operands = 2 * hidden + shape.ffn_size + (attended if stack.operand_bytes < stack.value_bytes else 0)
    outputs = {
        "qkv": shape.qkv_size,
        "attention": attended,
        "projection": hidden,
        "gate_up": 2 * shape.ffn_size,
        "down": hidden,
    }
    if "attention" in kept:
        kept.add("qkv")
    tokens = micro_batch_tokens(run) / run.layout.tensor
    return (
        tokens * (values * stack.value_bytes + operands * stack.operand_bytes),
        tokens * (hidden + sum(outputs[name] for name in kept)) * stack.value_bytes,
    )


def _rank_memory(run: Run, stack: Stack, rank: PipelineRank) -> Memory:
    shape, layout, tokens = run.shape, run.layout, micro_batch_tokens(run)
    plain, recomputed = layer_activations(run, stack)
    hidden_states = tokens * shape.hidden_size * stack.value_bytes

    chunks = [(chunk.layers - chunk.recomputed) * plain + chunk.recomputed * recomputed for chunk in rank.chunks]
    activations = peak_in_flight(layout, rank.index, chunks)
    if stack.kernels.offload:
        activations = min(activations, RESIDENT_LAYERS * plain)
    if rank.last:
        activations += 2 * hidden_states / layout.tensor

    # The gradients of the MLP's wide tensors, a gathered input with its gradient, and a layer that is run again.
    temporaries = 3 * tokens * shape.ffn_size / layout.tensor * stack.value_bytes + 2 * hidden_states
    if any(chunk.recomputed for chunk in rank.chunks):
        temporaries += plain
    return Memory(
        pipeline_rank=rank.index,
        weights=rank.layer_parameters * _layer_weight_bytes(stack) + rank.other_parameters * stack.value_bytes,
        gradients=rank.parameters * stack.gradient_bytes,
        optimizer=rank.parameters * stack.optimizer_bytes / (layout.data * layout.context),
        activations=activations,
        logits=_logits_held(run, stack) * stack.value_bytes if rank.last else 0,
        overhead=RUNTIME_BYTES[run.device] + temporaries,
    )


def _layer_weight_bytes(stack: Stack) -> int:
    """Transformer Engine keeps an FP8 weight and its transpose, beside the bf16 weight or in its place."""
    fp8_copies = 2 if stack.operand_bytes == 1 else 0
    return fp8_copies + (0 if stack.kernels.fp8_weights else stack.value_bytes)


def _logits_held(run: Run, stack: Stack) -> int:
    tokens, columns = micro_batch_tokens(run), run.shape.vocab_size // run.layout.tensor
    if stack.transformer_engine:
        return tokens * columns
    return min(tokens * columns, GPU_LOGIT_TOKENS * columns if run.device == "cuda" else CPU_LOGITS)

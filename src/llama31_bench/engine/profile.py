"""Times training steps on synthetic tokens."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from llama31_bench.callbacks.throughput import throughput
from llama31_bench.callbacks.trace import Trace
from llama31_bench.checkpoint.weights import RandomWeights
from llama31_bench.config.run import Run
from llama31_bench.data.batches import RandomSequences, training_batches
from llama31_bench.data.module import share_of_this_rank, to_device
from llama31_bench.engine import environment
from llama31_bench.engine.distributed import connected, from_all_ranks
from llama31_bench.engine.megatron import MegatronLlama, start_model_parallelism
from llama31_bench.engine.placement import Placement
from llama31_bench.engine.signals import PauseRequest
from llama31_bench.engine.speed import peak_of
from llama31_bench.errors import RunFailed

_PARTS = {
    "forward-compute": "forward_seconds",
    "backward-compute": "backward_seconds",
    "optimizer": "optimizer_seconds",
}


def profile(run: Run, placement: Placement, pause: PauseRequest, warm_up_steps: int, steps: int) -> dict[str, Any]:
    """Times are rank 0's medians, and memory is that of the fullest rank."""
    window = run.config.profiler
    traced = window.wait + window.warmup + window.active if window.enabled else 0
    with connected(run, placement) as device:
        start_model_parallelism(run)
        llama = MegatronLlama(run, RandomWeights(run.shape, run.seed or 0, device), device)
        llama.warm_up()
        peak, trace, timers = peak_of(run, device), Trace(run), _Timers(device)
        llama.chunks[0].config.timers = timers
        timings, untraced = [], warm_up_steps + steps  # tracing slows a step, so it comes after the measured ones
        batches = training_batches(run, RandomSequences(run), share_of_this_rank(), range(untraced + traced))
        for number, batch in enumerate(batches):
            if any(from_all_ranks(pause.signal)):
                raise RunFailed("interrupted")
            if number == untraced:
                trace.on_train_start()
            began = time.perf_counter()
            llama.forward_backward(to_device(batch, device))
            timers("optimizer").start()
            llama.optimizer.step()
            timers("optimizer").stop()
            timings.append(timers.take() | {"step_seconds": time.perf_counter() - began})
            if number >= untraced:
                trace.on_train_batch_end()
        if traced:
            trace.on_train_end()
        times = {key: statistics.median(t[key] for t in timings[warm_up_steps:untraced]) for key in timings[0]}
        speed = throughput(run, times["step_seconds"], peak.flops, device)
        speed["peak_memory_gib"] = max(from_all_ranks(speed["peak_memory_gib"]))
        assumed = {"peak_tflops": peak.flops / 1e12, "peak_source": peak.source, "kernels": run.kernels.name}
        return (
            times
            | speed
            | assumed
            | {"precision": run.precision, "out_of_memory": False}
            | environment.describe(device)
        )


class _Timers:
    """Takes the place of Megatron's timers, which wait for the device at each start and stop."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: dict[str, list[Any]] = defaultdict(list)

    def __call__(self, name: str, **_: Any) -> "_Timer":
        return _Timer(self._marks[name] if name in _PARTS else None, self._on_gpu)

    def take(self) -> dict[str, float]:
        """Waits for the device."""
        torch.cuda.synchronize()
        marks, self._marks = self._marks, defaultdict(list)
        spans = {key: zip(marks[name][0::2], marks[name][1::2], strict=True) for name, key in _PARTS.items()}
        return {
            key: sum(a.elapsed_time(b) / 1e3 if self._on_gpu else b - a for a, b in pairs)
            for key, pairs in spans.items()
        }


@dataclass
class _Timer:
    marks: list[Any] | None
    on_gpu: bool

    def start(self, **_: Any) -> None:
        if self.marks is not None and self.on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        elif self.marks is not None:
            self.marks.append(time.perf_counter())

    stop = start

"""Lets Megatron-Core, which assumes CUDA throughout, run on a CPU. Active only where a run uses no GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.distributed import param_and_grad_buffer as buffers
from megatron.core.tensor_parallel import random as megatron_random
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.cuda, "current_device", lambda: _CPU),
        (torch.cuda, "synchronize", lambda *_, **__: None),
        (torch.cuda, "Stream", lambda *_, **__: None),
        (torch.cuda, "stream", lambda _: nullcontext()),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (megatron_random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
        (megatron_random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        (buffers, "dist_reduce_scatter_func", _unless_alone(buffers.dist_reduce_scatter_func)),
        (buffers, "dist_all_gather_func", _unless_alone(buffers.dist_all_gather_func)),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(_CudaMeansCpu())
        yield


def _unless_alone(in_place_collective: Callable[..., Any]) -> Callable[..., Any]:
    """For a group of one, gloo would still make a copy of all gradients or weights."""
    return lambda *args, group, **kwargs: (
        in_place_collective(*args, group=group, **kwargs) if group.size() > 1 else None
    )


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and _is_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": _CPU}
        elif kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        elif func is torch.Tensor.cuda or (func is torch.Tensor.to and args[1:] == ("cuda",)):
            return args[0]
        elif func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")  # Megatron's optimizers compare this string
        return func(*args, **(kwargs or {}))


def _is_cuda(device: Any) -> bool:
    return device is not None and str(device).startswith("cuda")

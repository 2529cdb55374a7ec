"""Sees every operator on tensors that hold no data, and counts FLOPs, collectives and the host's reads."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from llama31_bench.compat.absent_cluster import META, USERBUFFERS, finished, group_of
from llama31_bench.measure.memory import MemoryTracker

aten = torch.ops.aten
_GROUPS = {
    "TENSOR_MODEL_PARALLEL_GROUP": "TP",
    USERBUFFERS: "TP",
    "PIPELINE_MODEL_PARALLEL_GROUP": "PP",
    "CONTEXT_PARALLEL_GROUP": "CP",
    "DATA_PARALLEL_GROUP_WITH_CP": "DP",
    "EMBEDDING_GROUP": "embedding",
    "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": "world",
    "default_pg": "world",
}
_COLLECTIVES = {"allgather": "all_gather", "allreduce": "all_reduce", "reduce_scatter": "reduce_scatter"}
_FIRST_FACTOR = {aten.mm: 0, aten._scaled_mm: 0, aten.addmm: 1, aten.addmm_: 1}  # its place among the arguments


class Meter(TorchDispatchMode):
    """`counts` has the keys "flops" and "host_reads", and ("calls", name) and ("bytes", name) for each collective."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = MemoryTracker()
        self.counts: Counter[Any] = Counter()
        self._results: dict[Any, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and hiding each operator from the compiler takes time."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} if kwargs else {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # an FP8 tensor comes back here with its parts
        if func.namespace == "c10d":
            self._count_collective(func, args)
            return finished(func, args)
        if func.is_view:
            return func(*args, **kwargs)
        if (on_host := self._to_host(func, args, kwargs)) is not None:
            return on_host
        self.counts["flops"] += _flops(func.overloadpacket, args)
        result = self._run(func, args, kwargs)
        for tensor in _tensors(result):
            if tensor.is_meta:
                self.memory.track(tensor)
        return result

    def _count_collective(self, func: Any, args: Any) -> None:
        """A collective's bytes are those of its whole tensor, as nccl-tests counts them."""
        group, operator = group_of(args), func.overloadpacket.__name__.strip("_")
        if group.size() > 1:
            kind = next((name for prefix, name in _COLLECTIVES.items() if operator.startswith(prefix)), operator)
            name = f"{_GROUPS.get(group.group_desc, group.group_desc)} {kind}"
            self.counts["calls", name] += 1
            self.counts["bytes", name] += max(sum(tensor.nbytes for tensor in _tensors(each)) for each in args)

    def _to_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What the host gets, if this operator brings it something."""
        result: Any
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            result, waits = torch.zeros((), dtype=args[0].dtype).item(), True
        elif func is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            result, waits = args[0], args[2:] != (True,)
        elif func is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            result, waits = torch.empty_like(args[0], device="cpu"), not kwargs.get("non_blocking")
            if result.ndim < 2:  # Transformer Engine also copies whole weights, whose pages stay untouched
                result.zero_()
        else:
            return None
        self.counts["host_reads"] += waits
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """torch works out most results' shapes in Python, which takes longer than all the rest. So once is enough."""
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if (known := self._results.get(key)) is not None:
            return known(args)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            size, stride, dtype = result.shape, result.stride(), result.dtype
            if not func._schema.is_mutable and func is not aten._unsafe_view.default:
                self._results[key] = lambda _: torch.empty_strided(size, stride, dtype=dtype, device=META)
            elif result is args[0] and torch.Tag.inplace_view not in func.tags:
                self._results[key] = lambda args: args[0]
        return result


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _flops(operator: Any, args: Any) -> int:
    """Of matrix products. Attention's backward pass counts as two forward passes, as it does in MFU."""
    if (first := _FIRST_FACTOR.get(operator)) is not None:
        return int(2 * args[first].numel() * args[first + 1].size(1))
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        return _attention_flops(args[0], args[1], causal=args[4:] == (True,))
    if operator is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 2 * _attention_flops(args[1], args[2], causal=args[7])
    return 0


def _attention_flops(query: Tensor, key: Tensor, causal: bool) -> int:
    """A causal mask spares half of the block on the diagonal."""
    return query.numel() * (4 * key.size(2) - 2 * causal * query.size(2))

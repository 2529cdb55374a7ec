"""Compiles the small functions between the matrix products, where it can."""

import os
import shutil
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_VARIANTS = 64  # of one function: for each size of matrix, with and without gradients


def missing_compiler(device: str) -> str | None:
    """Triton, too, builds its launchers with the host's compiler."""
    variable, default = ("CXX", "g++") if device == "cpu" else ("CC", "gcc")
    if not shutil.which(compiler := os.environ.get(variable, default)):
        return compiler
    return "triton" if device == "cuda" and not find_spec("triton") else None


def fused(function: Function, compile: bool) -> Function:
    return cast(Function, _compiled(function)) if compile else function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    compiled = torch.compile(function, dynamic=False)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():  # the CPU adapter's mode is not for the compiler to trace
            return compiled(*arguments)

    return call

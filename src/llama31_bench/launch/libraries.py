"""What must be settled before torch, Transformer Engine and Megatron-Core are imported. Imports none of them."""

import os
from dataclasses import replace

from llama31_bench.compat.libraries import emulate_transformer_engine, hide_gpu_libraries
from llama31_bench.config.kernels import check_installed, missing_compiler
from llama31_bench.config.run import Run
from llama31_bench.console import warn


def for_this_machine(run: Run, speaks: bool) -> Run:
    """A run is resolved for its cluster, which may be elsewhere. Here it meets what is installed."""
    check_installed(run.kernels)
    if not (run.kernels.compile and (missing := missing_compiler(run.device))):
        return run
    if speaks:
        warn(f"{missing} is not installed, so the kernels run uncompiled, and slower")
    return replace(run, kernels=replace(run.kernels, compile=False))


def prepare_libraries(run: Run) -> None:
    _set_gpu_variables(run)
    if run.device == "cpu" and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # of 300,000: on shared cores, spinning starves the awaited
    if run.kernels.library == "torch":
        hide_gpu_libraries()
    elif run.kernels.emulated:
        emulate_transformer_engine()


def _set_gpu_variables(run: Run) -> None:
    """CUDA and torch's allocator read theirs once, and importing Transformer Engine starts both."""
    layout = run.layout
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # against fragmentation
    if layout.tensor * layout.context > 1:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's overlap needs kernels to start in order
    if layout.pipeline > 1:
        variables["NCCL_P2P_NET_CHUNKSIZE"] = str(2**21)  # as NVIDIA's submissions do
    if layout.ranks_per_replica > 1:
        variables["NCCL_NVLS_ENABLE"] = "0"  # its buffers, for each group, take memory that the model needs
    if run.kernels.cuda_graphs:
        variables["NCCL_GRAPH_REGISTER"] = "0"  # NCCL cannot register the allocator's expandable segments
        variables["TORCH_NCCL_AVOID_RECORD_STREAMS"] = "1"  # or a graph's pool reuses no memory that was sent
    if layout.ranks > 1:  # norms leave some multiprocessors to the collectives that overlap with them
        variables["NVTE_FWD_LAYERNORM_SM_MARGIN"] = variables["NVTE_BWD_LAYERNORM_SM_MARGIN"] = "8"
        variables["NCCL_MIN_NCHANNELS"] = "4"  # as NVIDIA's submissions do
    if run.precision == "nvfp4":  # as NVIDIA's submissions do: trained weights take none of the recipe's three aids
        variables["NVTE_NVFP4_DISABLE_RHT"] = "1"
        for aid in ("STOCHASTIC_ROUNDING", "2D_QUANTIZATION"):
            variables[f"NVTE_NVFP4_DISABLE_{aid}"] = str(int(run.initial_weights is not None))
    for name, value in variables.items() if run.device == "cuda" or run.kernels.emulated else ():
        os.environ.setdefault(name, value)

"""The GPUs that plans are made for, from NVIDIA's data sheets for the SXM modules in a DGX."""

import re
from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    bf16_flops: float  # dense
    fp8_flops: float
    memory_gib: float  # what a process can allocate
    memory_bandwidth: float  # bytes a second; the links' are for one GPU, in each direction
    nvlink_bandwidth: float = 450e9
    network_bandwidth: float = 50e9  # a 400 Gb/s adapter for each GPU
    host_bandwidth: float = 64e9  # PCIe 5

    def peak_flops(self, precision: str) -> float:
        return {"fp32": 67e12, "bf16": self.bf16_flops, "fp8": self.fp8_flops}[precision]


GPUS = {
    "h100": Gpu(989e12, 1979e12, memory_gib=79.1, memory_bandwidth=3.35e12),
    "h200": Gpu(989e12, 1979e12, memory_gib=139.8, memory_bandwidth=4.8e12),
}


def model_of(name: str) -> str | None:
    """The key in `GPUS` for a name such as "NVIDIA H100 80GB HBM3". The PCIe and NVL cards have other figures."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    return None if words & {"pcie", "nvl"} else next((model for model in GPUS if model in words), None)

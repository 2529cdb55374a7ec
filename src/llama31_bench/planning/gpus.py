"""The GPUs that plans are made for, from NVIDIA's data sheets for the SXM modules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    bf16_flops: float  # dense
    fp8_flops: float

    def peak_flops(self, precision: str) -> float:
        return {"fp32": 67e12, "bf16": self.bf16_flops, "fp8": self.fp8_flops}[precision]


GPUS = {"h100": Gpu(989e12, 1979e12), "h200": Gpu(989e12, 1979e12)}

"""Which kernels a run uses, and what it keeps for the backward pass."""

from dataclasses import dataclass
from importlib.util import find_spec

from llama31_bench.config.layout import Layout
from llama31_bench.config.schema import Config
from llama31_bench.errors import BadInput
from llama31_bench.rules.shapes import ModelShape

_WORTH_COMPILING_ON_CPU = 10**7  # parameters; a smaller model is done before the compiler would be


@dataclass(frozen=True)
class Kernels:
    library: str  # torch or transformer_engine
    compile: bool
    tensor_overlap: bool
    fp8_weights: bool
    recompute_every: int  # layers; 0 is none
    kept: tuple[str, ...]  # the operations that a recomputed layer does not run again
    offload: bool

    def recomputes(self, layer: int) -> bool:
        """Layers count from 0, over the whole model."""
        return self.recompute_every > 0 and layer % self.recompute_every == 0


def resolve_kernels(config: Config, shape: ModelShape, layout: Layout, device: str, precision: str) -> Kernels:
    """Transformer Engine's own options fall away under torch's kernels, so that one config serves both."""
    given, recompute = config.kernels, config.activations.recompute
    library: str = given.library
    if library == "auto":
        usable = device == "cuda" and precision != "fp32" and find_spec("transformer_engine")
        library = "transformer_engine" if usable else "torch"
    fused = library == "transformer_engine"
    worthwhile = config.engine == "megatron" and (device == "cuda" or shape.parameters >= _WORTH_COMPILING_ON_CPU)
    kernels = Kernels(
        library=library,
        compile=worthwhile if given.compile is None else given.compile,
        tensor_overlap=fused and given.tensor_overlap and layout.tensor > 1,
        fp8_weights=fused and given.fp8_weights and precision == "fp8",
        recompute_every=recompute if isinstance(recompute, int) else int(recompute != "none"),
        kept=tuple(recompute) if isinstance(recompute, list) else (),
        offload=config.activations.offload,
    )
    if fused and (device != "cuda" or precision == "fp32"):
        raise BadInput("kernels.library: transformer_engine needs device=cuda, and precision bf16 or fp8")
    if fused and kernels.offload and (layout.pipeline > 1 or kernels.recompute_every):
        raise BadInput("activations.offload: Transformer Engine cannot offload with a pipeline or with recomputation")
    tokens = config.data.sequence_length // layout.context * layout.micro_batch_size
    sizes = (shape.hidden_size, shape.ffn_size // layout.tensor, shape.head_size, tokens)
    if precision == "fp8" and device == "cuda" and any(size % 16 for size in sizes):
        raise BadInput("precision: fp8 needs each rank's hidden, FFN and head sizes and tokens in multiples of 16")
    return kernels


def check_installed(kernels: Kernels) -> None:
    if kernels.library == "transformer_engine" and not find_spec("transformer_engine"):
        raise BadInput("kernels.library: transformer_engine is not installed; use the container, or leave this on auto")

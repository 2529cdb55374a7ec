"""The weights that a run starts from."""

import torch

from llama31_bench.checkpoint.hugging_face import INDEX_FILE, HuggingFaceWeights
from llama31_bench.checkpoint.weights import RandomWeights, Weights
from llama31_bench.config import hugging_face
from llama31_bench.config.hub import local_folder
from llama31_bench.config.run import Run


def initial_weights(run: Run, device: torch.device) -> Weights:
    """Checks the files, and reads no tensor yet."""
    if run.initial_weights is None:
        return RandomWeights(run.shape, run.seed or 0, device)
    folder = local_folder(run.initial_weights, ["config.json", "model*.safetensors", INDEX_FILE], "checkpoint.initial")
    return HuggingFaceWeights(folder, hugging_face.read_shape(folder))

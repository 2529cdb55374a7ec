# The base of the 70B configs: the 405B benchmark's data and schedule on a smaller model, from random weights.
# For debugging a cluster. Not a benchmark.
extends: llama31_405b
model: {preset: 70b}
batch: {global_size: 128}
cluster: {nodes: 8}
parallel: {tensor: 4, pipeline: 4, virtual_pipeline: 5, context: 2}
eval: {every: 6400, samples: 256}
stop: {max_steps: 100}

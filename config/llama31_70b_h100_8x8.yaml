# 64 H100, for debugging. Not a benchmark.
extends: llama31_70b
cluster: {nodes: 8}

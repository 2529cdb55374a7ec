# 64 H100.
extends: llama31_8b
cluster: {nodes: 8}
batch: {global_size: 64}

# NVIDIA's layout on 8,192 H100.
extends: llama31_405b
cluster: {nodes: 1024}
batch: {global_size: 1536}

# NVIDIA's layout on 512 H100.
extends: llama31_405b
cluster: {nodes: 64}

# NVIDIA's layout on 2,048 H100.
extends: llama31_405b
cluster: {nodes: 256}

# Nebius's layout on 512 H200.
extends: llama31_405b
cluster: {nodes: 64, gpu: h200}
parallel: {tensor: 4}

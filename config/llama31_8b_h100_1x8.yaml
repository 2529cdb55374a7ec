# One DGX H100.
extends: llama31_8b
cluster: {nodes: 1}

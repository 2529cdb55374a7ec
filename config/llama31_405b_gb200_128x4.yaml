# NVIDIA's layout and precision on 512 GB200. Submit it with --segment=16, which gives each stage an NVLink domain.
extends: llama31_405b
precision: nvfp4
cluster: {nodes: 128, devices_per_node: 4, gpu: gb200, segment: 16}
parallel: {tensor: 4}

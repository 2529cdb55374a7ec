# NVIDIA's layout on one GB200 NVL72. Its short steps want kernels.cuda_graphs=true, which has never run on a GPU.
extends: llama31_8b
cluster: {nodes: 18, devices_per_node: 4, gpu: gb200, segment: 18}
parallel: {context: 2}
batch: {global_size: 36}
kernels: {fp8_scaling: current}

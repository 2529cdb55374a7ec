# The base of the 405B configs, in the layout of NVIDIA's H100 submissions.
benchmark: llama31_405b
device: cuda
precision: fp8
batch: {global_size: 1152}
cluster: {nodes: 64, devices_per_node: 8, gpu: h100}
parallel: {tensor: 8, pipeline: 8, virtual_pipeline: 8, context: 2}
kernels: {tensor_overlap: true, fp8_weights: true, fp8_scaling: delayed}
optimizer: {grad_dtype: bf16}
stop: {max_step_seconds: 1600}

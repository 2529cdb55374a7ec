# One DGX B200, in the precision and the batch of the published results.
extends: llama31_8b
precision: nvfp4
cluster: {nodes: 1, gpu: b200}
batch: {global_size: 16, micro_size: 2}

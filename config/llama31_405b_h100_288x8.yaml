# The MLCommons reference's layout and precision, on 2,304 H100.
extends: llama31_405b
precision: bf16
cluster: {nodes: 288}
parallel: {pipeline: 9, virtual_pipeline: 7, context: 4}
optimizer: {grad_dtype: fp32}

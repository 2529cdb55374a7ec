output_dir: /srv/format_1/paused
name: tiny
benchmark: llama31_405b
ruleset: 6.0.0
seed: 1
device: cpu
engine: megatron
precision: fp32
model:
  preset: demo
  layers: 2
  hidden_size: 8
  ffn_size: 16
  heads: 2
  kv_heads: 2
  vocab_size: 256
  head_size: 4
  norm_epsilon: 1.0e-05
  rope_base: 500000.0
  rope_factor: 8.0
  rope_low_frequency_factor: 1.0
  rope_high_frequency_factor: 4.0
  rope_original_context: 8192
  tied_embeddings: false
data:
  root: /srv/format_1
  train:
  - /srv/format_1/train
  validation: /srv/format_1/validation
  tokenizer: builtin:bytes
  sequence_length: 16
  index_dir: null
batch:
  global_size: 4
  micro_size: 1
optimizer:
  lr: 0.02
  end_lr: 8.0e-07
  warmup_steps: 2
  total_steps: 12
  grad_dtype: fp32
eval:
  first: 12
  every: 12
  samples: 5
  target: 0.01
submission:
  org: unnamed
  platform: unnamed
  division: open
  status: onprem
cluster:
  nodes: 1
  devices_per_node: 2
  gpu: h100
parallel:
  tensor: 2
  pipeline: 1
  virtual_pipeline: 1
  context: 1
kernels:
  library: auto
  compile: null
  tensor_overlap: false
  fp8_weights: false
  gc_every_steps: 100
activations:
  recompute:
  - attention
  offload: false
profiler:
  enabled: false
  wait: 1
  warmup: 1
  active: 2
checkpoint:
  initial: null
  every_steps: null
  keep: 2
  at_end: false
  dir: null
  resume_from: null
stop:
  max_steps: 6
  on_step: 2
  steps_per_job: null
  max_step_seconds: 7200.0
  patience: null
loggers:
  tensorboard: false
  wandb_project: null

# A small Llama learns Python source, byte by byte, on a CPU. Not a benchmark result.
output_dir: results/demo
device: cpu
model: {preset: demo}
data:
  train: [builtin:train]
  validation: builtin:validation
  tokenizer: builtin:bytes
  sequence_length: 64
batch: {global_size: 16, micro_size: 8}
optimizer: {lr: 3e-3, warmup_steps: 20, total_steps: 1000}
eval: {every: 800, samples: 512, target: 2.4}

# The 405B benchmark's context, validation size and target with a very small Llama, so that the official
# checker can judge a whole run on a CPU. Not a benchmark result.
output_dir: results/rehearsal
device: cpu
model: {preset: rehearsal}
data:
  train: [builtin:train]
  validation: builtin:validation
  tokenizer: builtin:bytes
batch: {global_size: 4, micro_size: 2}
optimizer: {lr: 2e-2, warmup_steps: 4, total_steps: 60}
eval: {every: 80}

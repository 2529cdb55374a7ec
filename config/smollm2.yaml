# Real weights and real text on a CPU: evaluates SmolLM2-135M untrained, then trains it for a few steps.
# Needs the two files that docs/data.md prepares. Not a benchmark result.
output_dir: results/smollm2
checkpoint: {initial: HuggingFaceTB/SmolLM2-135M}
data:
  train: [data/train]
  validation: data/validation
  tokenizer: HuggingFaceTB/SmolLM2-135M
  sequence_length: 256
batch: {global_size: 2}
optimizer: {lr: 1e-5, warmup_steps: 1, total_steps: 4}
eval: {first: 0, every: 8, samples: 12, target: 3.0}

device: cpu
model: {preset: demo, layers: 2, hidden_size: 8, ffn_size: 16, heads: 2, kv_heads: 2, vocab_size: 256}
data: {train: [train], validation: validation, tokenizer: builtin:bytes, sequence_length: 16}
batch: {global_size: 4}
optimizer: {lr: 2e-2, warmup_steps: 2, total_steps: 12}
eval: {every: 12, samples: 5, target: 0.01}
activations: {recompute: [attention]}
stop: {max_steps: 6}

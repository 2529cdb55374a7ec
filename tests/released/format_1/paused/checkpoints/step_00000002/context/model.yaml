_target_: nemo.collections.llm.gpt.model.llama.LlamaModel
config:
  _target_: nemo.collections.llm.gpt.model.llama.Llama31Config
  ffn_hidden_size: 16
  hidden_size: 8
  high_freq_factor: 4.0
  kv_channels: 4
  layernorm_epsilon: 1.0e-05
  low_freq_factor: 1.0
  num_attention_heads: 2
  num_layers: 2
  num_query_groups: 2
  old_context_len: 8192
  rotary_base: 500000.0
  scale_factor: 8.0
  share_embeddings_and_output_weights: false
  vocab_size: 256

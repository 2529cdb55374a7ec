"""Megatron-Core's Llama, and the kernels that it is built from."""

"""MLPerf Training for Llama 3.1 405B and 8B, on Lightning and Megatron-Core."""

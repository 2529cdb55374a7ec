"""Runs training: Megatron-Core under a Lightning Trainer."""

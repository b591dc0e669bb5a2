"""Implements GPT-2: its config, its layers and its sharding policy."""

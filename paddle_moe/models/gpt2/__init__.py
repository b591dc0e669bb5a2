"""GPT-2: its config, layers, policy and files."""

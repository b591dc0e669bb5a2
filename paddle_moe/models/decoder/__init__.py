"""Implements `CausalLM`: one decoder and one policy, with a table for each family of models."""

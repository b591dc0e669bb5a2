"""Hugging Face's folders: one loader and one exporter for all models."""

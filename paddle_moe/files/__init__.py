"""Reads and writes safetensors and JSON files, and replaces a folder's content atomically."""

"""Loads and exports Hugging Face folders, in one way for all models."""

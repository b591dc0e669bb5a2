"""Describes which ranks hold which parameters, and matches and compares those across ranks."""

"""Adapters that turn other people's marks, wrappers and optimizers into plain records."""

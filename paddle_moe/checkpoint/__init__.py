"""Saves and loads training state on any parallel layout. `manifest.py` describes the format."""

from paddle_moe.checkpoint.load import load_checkpoint
from paddle_moe.checkpoint.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]

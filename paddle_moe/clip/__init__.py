"""Clips gradients by their global norm: that of the unsharded model, on any parallel layout."""

from paddle_moe.clip.global_norm import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm

__all__ = ["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"]

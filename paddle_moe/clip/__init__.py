"""Gradient clipping by the global norm: measure the norm, compute the coefficient, and scale."""

from paddle_moe.clip.global_norm import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm

__all__ = ["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"]

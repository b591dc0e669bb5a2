"""The gradient clip. A step goes one way: measure, decide, apply."""

from paddle_moe.clip.global_norm import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm

__all__ = ["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"]

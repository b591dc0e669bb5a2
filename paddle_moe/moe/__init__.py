"""Implements the mixture-of-experts layer: router, token dispatch, experts and sharding policy."""

from paddle_moe.moe import policy as policy  # which registers itself

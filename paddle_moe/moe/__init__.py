"""The mixture-of-experts layer: router, dispatch, experts and their policy."""

from paddle_moe.moe import policy as policy  # which registers itself

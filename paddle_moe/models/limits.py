"""Sizes past which a config is refused, since even listing its tensors would take for ever."""

MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 17  # in all layers together

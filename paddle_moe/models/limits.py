"""Sizes past which a config is refused, since Paddle could not build it, or would take for ever."""

from math import prod

MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 17  # in all layers together
MOST_TOKENS = 1 << 24  # in a vocabulary, or in a table of positions
MOST_POSITIONS = 1 << 31  # where they are rotary
MOST_WIDTH = 1 << 28  # four times that, as in GPT-2's MLP, still fits an int32
MOST_WEIGHTS = 1 << 35  # in one matrix, or in one stack of experts


def require_at_most(most: int, sizes: dict[str, int]) -> None:
    """Limits the product of those fields."""
    if (size := prod(map(int, sizes.values()))) > most:
        shown = size if size < 10**30 else "over 10**30"  # Python refuses to print the longest
        raise ValueError(f"{' times '.join(sizes)} is {shown}. It must be {most} or less.")

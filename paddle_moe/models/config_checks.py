"""Holds the checks that all configs share: size limits, and no use in PaddleFormers' trainer."""

from math import prod
from typing import Any, TypeVar

from paddle_moe import _checks
from paddle_moe._paddle import callers

MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 17  # in all layers together
MOST_TOKENS = 1 << 24  # in a vocabulary, or in a table of positions
MOST_POSITIONS = 1 << 31  # where they are rotary
MOST_WIDTH = 1 << 28  # four times that, as in GPT-2's MLP, still fits an int32
MOST_WEIGHTS = 1 << 35  # in one matrix, or in one stack of experts
_Config = TypeVar("_Config", bound=type)


def require_at_most(most: int, sizes: dict[str, int]) -> None:
    """Raises if the product of the sizes is more than Paddle could build in good time."""
    _checks.at_most(" times ".join(sizes), prod(map(int, sizes.values())), most)


def rejecting_trainers(config: _Config) -> _Config:
    """Makes a config raise in PaddleFormers' trainer, which begins by setting `use_cache`."""
    set_field: Any = config.__setattr__

    def checked(self: Any, name: str, value: Any) -> None:
        if name == "use_cache" and callers.in_paddleformers_trainer():
            raise TypeError(
                f"PaddleFormers' trainer cannot train a model with a {config.__name__}: its labels "
                "are shifted already, and the model would shift them again. Train the model in a "
                "loop of your own, or give the trainer one of PaddleFormers' models."
            )
        set_field(self, name, value)

    config.__setattr__ = checked  # type: ignore[method-assign, assignment]
    return config

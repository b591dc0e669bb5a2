"""Keeps our models out of PaddleFormers' trainer, which would shift their labels a second time."""

from typing import Any, TypeVar

from paddle_moe._paddle import callers

_Config = TypeVar("_Config", bound=type)


def refusing_trainers(config: _Config) -> _Config:
    """Makes a config's class refuse the trainer, which begins by setting one of its fields."""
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

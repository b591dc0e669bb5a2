"""Paddle's arguments: our one other default, and those that a later Paddle may add."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

DEFAULTS = {"multi_precision": True}  # without masters, most bfloat16 weights never move
_APPLIED = {
    *("self", "learning_rate", "parameters", "weight_decay", "grad_clip", "name"),
    *("beta1", "beta2", "epsilon", "amsgrad", "lazy_mode", "lr_ratio", "apply_decay_param_fun"),
    *("multi_precision", "use_multi_tensor", "use_lowprecision_moment"),
}


def signature_of(stock_init: Callable[..., None]) -> inspect.Signature:
    """With our defaults."""
    signature = inspect.signature(stock_init)
    own = signature.parameters.items()
    return signature.replace(
        parameters=[each.replace(default=DEFAULTS.get(name, each.default)) for name, each in own]
    )


def unknown_defaults(stock_init: Callable[..., None]) -> dict[str, Any]:
    """Of the arguments that our update knows nothing of."""
    listed = inspect.signature(stock_init).parameters
    return {name: each.default for name, each in listed.items() if name not in _APPLIED}


def first_unknown(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """The name of one of those that is given another value."""
    return next((name for name, each in defaults.items() if given.get(name, each) != each), None)


def require_known(kind: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if name := first_unknown(defaults, given):
        raise NotImplementedError(
            f"This Paddle's {kind} takes '{name}', which paddle_moe's fused update does not apply. "
            f"Leave it out, or use paddle.optimizer.{kind} with paddle_moe's clip."
        )

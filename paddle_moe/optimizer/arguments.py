"""Paddle's arguments: our one other default, and those that a later Paddle may add."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from paddle_moe._paddle.declarations import stock_class
from paddle_moe._paddle.optimizers import Optimizer

_APPLIED = {
    *("self", "learning_rate", "parameters", "weight_decay", "grad_clip", "name"),
    *("beta1", "beta2", "epsilon", "amsgrad", "lazy_mode", "lr_ratio", "apply_decay_param_fun"),
    *("multi_precision", "use_multi_tensor", "use_lowprecision_moment"),
}
_unknown: dict[Callable[..., None], dict[str, Any]] = {}


def signature_of(stock_init: Callable[..., None]) -> inspect.Signature:
    """Paddle's signature with masters by default, without which bfloat16 weights barely move."""
    signature = inspect.signature(stock_init)
    own = dict(signature.parameters)
    own["multi_precision"] = own["multi_precision"].replace(default=True)
    if "beta2" in own:
        own["compact_state"] = inspect.Parameter(
            "compact_state", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool
        )
    return signature.replace(parameters=list(own.values()))


def unknown_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """The defaults of those arguments of its Paddle class that our update knows nothing of."""
    if (init := stock_class(optimizer).__init__) not in _unknown:  # type: ignore[misc]
        listed = inspect.signature(init).parameters
        _unknown[init] = {n: each.default for n, each in listed.items() if n not in _APPLIED}
    return _unknown[init]


def first_unknown(optimizer: Optimizer, given: Mapping[str, Any]) -> str | None:
    """The name of one of those that is given another value."""
    defaults = unknown_defaults(optimizer).items()
    return next((name for name, each in defaults if given.get(name, each) != each), None)


def require_known(optimizer: Optimizer, given: Mapping[str, Any]) -> None:
    if "compact_state" in given:
        raise ValueError("compact_state is for a whole optimizer. Take it out of the group.")
    if name := first_unknown(optimizer, given):
        kind = getattr(stock_class(optimizer), "__name__", "")
        raise NotImplementedError(
            f"This Paddle's {kind} takes '{name}', which paddle_moe's fused update does not apply. "
            f"Leave it out, or use paddle.optimizer.{kind} with paddle_moe's clip."
        )

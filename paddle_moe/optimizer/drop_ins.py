"""Defines fused drop-in replacements for Paddle's SGD, Adam and AdamW."""

from typing import Any

import paddle

from paddle_moe._paddle.optimizers import Optimizer, option_of, param_groups, tables_of
from paddle_moe.optimizer import fused
from paddle_moe.optimizer.fused import FusedOptimizer
from paddle_moe.optimizer.muon.optimizer import Muon
from paddle_moe.optimizer.update_rules import AdamRule, AdamWRule, Option, Rule, SGDRule


class SGD(FusedOptimizer, paddle.optimizer.SGD):
    """Updates all tensors in one kernel, and is otherwise `paddle.optimizer.SGD`.

    Args:
        positional: Paddle's arguments.
        options: Paddle's arguments. `multi_precision` defaults to True.

    Raises:
        NotImplementedError: An argument of a newer Paddle is set, which the kernel does not apply.
    """

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return SGDRule()


class Adam(FusedOptimizer, paddle.optimizer.Adam):
    """Updates all tensors in one kernel, and is otherwise `paddle.optimizer.Adam`.

    Args:
        positional: Paddle's arguments.
        options: Paddle's arguments. `multi_precision` defaults to True, and `use_multi_tensor` has
            no effect. `compact_state=True` keeps the moments in bf16, and of a bf16 weight's fp32
            master weight only the 16 bits that the weight lacks.

    Raises:
        NotImplementedError: An argument of a newer Paddle is set, which the kernel does not apply.
    """

    takes_compact_state = True

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamRule(option)


class AdamW(FusedOptimizer, paddle.optimizer.AdamW):
    """Updates all tensors in one kernel, and is otherwise `paddle.optimizer.AdamW`.

    Args:
        positional: Paddle's arguments.
        options: Paddle's arguments, and `compact_state` as in `Adam`. `multi_precision` defaults to
            True, and `lr_ratio` works on a CPU too.

    Raises:
        NotImplementedError: An argument of a newer Paddle is set, which the kernel does not apply.
    """

    takes_compact_state = True

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamWRule(option)


_FUSED_CLASSES = {ours.__bases__[1]: ours for ours in (SGD, Adam, AdamW)}
# So that help() and inspect.signature show the arguments of the installed Paddle.
for _paddles, _ours in _FUSED_CLASSES.items():
    vars(_ours)["__init__"].__signature__ = fused.signature_of(vars(_paddles)["__init__"])


def fuse_in_place(optimizer: Optimizer, is_compact: bool = False) -> None:
    """Turns Paddle's own SGD, Adam or AdamW into ours, in place, with its settings and state.

    A subclass is left as it is, and so is one with a setting that we would not apply.
    """
    if type(optimizer) not in _FUSED_CLASSES:
        return
    kept = {n: option_of(optimizer, {}, n) for n in fused.unknown_defaults(optimizer)}
    given = [kept, *param_groups(optimizer)]
    if not any(fused.first_unknown(optimizer, each) for each in given):
        optimizer.__class__ = _FUSED_CLASSES[type(optimizer)]
        optimizer.take_over(is_compact and optimizer.takes_compact_state)


def turn_into_muon(optimizer: Optimizer, options: dict[str, Any], is_compact: bool) -> None:
    """Turns Paddle's own AdamW into a Muon, in place. `options` has Muon's own arguments."""
    if type(optimizer) is not paddle.optimizer.AdamW or any(tables_of(optimizer).dicts()):
        raise TypeError(
            f"Only a paddle.optimizer.AdamW without state can become Muon, and this is a "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}. Use optim='adamw', or give "
            "the trainer a paddle_moe.optimizer.Muon."
        )
    optimizer.__class__ = Muon
    optimizer.take_over_with(options, is_compact)

"""The fronts that take the place of Paddle's three optimizers."""

from typing import Any

import paddle

from paddle_moe._paddle.optimizers import Optimizer, option_of, param_groups
from paddle_moe.optimizer import arguments
from paddle_moe.optimizer.front import Front
from paddle_moe.optimizer.rules.adam import AdamRule, AdamWRule
from paddle_moe.optimizer.rules.rule import Option, Rule
from paddle_moe.optimizer.rules.sgd import SGDRule


class SGD(Front, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD`, fused."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return SGDRule()


class Adam(Front, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam`, fused, whatever `use_multi_tensor` says."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamRule(option)


class AdamW(Front, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW`, fused. `lr_ratio` works on the CPU too."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamWRule(option)


_FRONTS = {front.__bases__[1]: front for front in (SGD, Adam, AdamW)}
# So that help() and inspect.signature show the arguments of the installed Paddle.
for _stock, _front in _FRONTS.items():
    vars(_front)["__init__"].__signature__ = arguments.signature_of(vars(_stock)["__init__"])


def fuse_in_place(optimizer: Optimizer) -> None:
    """Makes one of Paddle's ours. Whoever holds it keeps it, with all settings and state.

    A subclass is left as it is, and so is one with a setting that we would not apply.
    """
    if type(optimizer) not in _FRONTS:
        return
    kept = {n: option_of(optimizer, {}, n) for n in arguments.unknown_defaults(optimizer)}
    given = [kept, *param_groups(optimizer)]
    if not any(arguments.first_unknown(optimizer, each) for each in given):
        optimizer.__class__ = _FRONTS[type(optimizer)]
        optimizer.take_over()

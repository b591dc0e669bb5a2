"""The fronts that take the place of Paddle's three optimizers."""

from typing import Any

import paddle

from paddle_moe._paddle.optimizers import Optimizer, option_of, param_groups, tables_of
from paddle_moe.optimizer import fused
from paddle_moe.optimizer.fused import FusedOptimizer
from paddle_moe.optimizer.muon.optimizer import Muon
from paddle_moe.optimizer.update_rules import AdamRule, AdamWRule, Option, Rule, SGDRule


class SGD(FusedOptimizer, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD`, fused."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return SGDRule()


class Adam(FusedOptimizer, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam`, fused, whatever `use_multi_tensor` says.

    `compact_state=True` keeps moments in bfloat16, and of a bfloat16 weight's master only the 16
    bits that the weight lacks.
    """

    takes_compact_state = True

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamRule(option)


class AdamW(FusedOptimizer, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW`, fused. It has Adam's `compact_state`, and `lr_ratio` on a CPU."""

    takes_compact_state = True

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamWRule(option)


_FRONTS = {fused.__bases__[1]: fused for fused in (SGD, Adam, AdamW)}
# So that help() and inspect.signature show the arguments of the installed Paddle.
for _stock, _front in _FRONTS.items():
    vars(_front)["__init__"].__signature__ = fused.signature_of(vars(_stock)["__init__"])


def fuse_in_place(optimizer: Optimizer, is_compact: bool = False) -> None:
    """Makes one of Paddle's ours. Whoever holds it keeps it, with all settings and state.

    A subclass is left as it is, and so is one with a setting that we would not apply.
    """
    if type(optimizer) not in _FRONTS:
        return
    kept = {n: option_of(optimizer, {}, n) for n in fused.unknown_defaults(optimizer)}
    given = [kept, *param_groups(optimizer)]
    if not any(fused.first_unknown(optimizer, each) for each in given):
        optimizer.__class__ = _FRONTS[type(optimizer)]
        optimizer.take_over(is_compact and optimizer.takes_compact_state)


def turn_into_muon(optimizer: Optimizer, options: dict[str, Any], is_compact: bool) -> None:
    """Likewise makes Paddle's AdamW a Muon, with these of that one's own arguments."""
    if type(optimizer) is not paddle.optimizer.AdamW or any(tables_of(optimizer).dicts()):
        raise TypeError(
            f"Only a paddle.optimizer.AdamW without state can become Muon, and this is a "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}. Use optim='adamw', or give "
            "the trainer a paddle_moe.optimizer.Muon."
        )
    optimizer.__class__ = Muon
    optimizer.take_over_with(options, is_compact)

"""Adam and AdamW."""

import numbers

from paddle_moe import _checks, ops
from paddle_moe.optimizer.rules.rule import Field, KernelSettings, Option, Rule


class AdamRule(Rule):
    op_name = "paddle_moe_adam"

    def __init__(self, option: Option) -> None:
        self.has_compact_masters, has_maximum = bool(option("compact_state")), option("amsgrad")
        is_narrow = self.has_compact_masters or bool(option("use_lowprecision_moment"))
        self.kernel = ops.UpdateRule.AMSGRAD if has_maximum else ops.UpdateRule.ADAM
        moments = ("moment1", "moment2", "moment2_max")[: 3 if has_maximum else 2]
        self.fields = tuple(Field(name, is_dithered=is_narrow) for name in moments)
        for name, usual in (("beta1", 0.9), ("beta2", 0.999)):
            # As in Paddle, the power of a beta that is a tensor starts from the usual one.
            start = float(given) if isinstance(given := option(name), numbers.Real) else usual
            self.fields += (Field(f"{name}_pow_acc", start, name, is_scalar=True),)

    def kernel_settings(self, option: Option) -> KernelSettings:
        names = ("beta1", "beta2", "epsilon")
        return KernelSettings(0.0, *(_checks.real(name, option(name)) for name in names))


class AdamWRule(AdamRule):
    op_name = "paddle_moe_adamw"

    def kernel_settings(self, option: Option) -> KernelSettings:
        decay = _checks.real("weight_decay", option("weight_decay"))
        return super().kernel_settings(option)._replace(decay=decay)

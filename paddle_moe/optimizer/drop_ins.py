"""Defines fused drop-in replacements for Paddle's SGD, Adam and AdamW."""

from typing import Any

import paddle

from paddle_moe._paddle.optimizers import Optimizer, option_of, param_groups, tables_of
from paddle_moe.optimizer import fused
from paddle_moe.optimizer.fused import FusedOptimizer
from paddle_moe.optimizer.muon.optimizer import Muon
from paddle_moe.optimizer.update_rules import AdamRule, AdamWRule, Option, Rule, SGDRule


class SGD(FusedOptimizer, paddle.optimizer.SGD):
    """Replaces `paddle.optimizer.SGD`, and updates all tensors in one kernel.

    Args:
        learning_rate: A number or a learning rate scheduler.
        parameters: The parameters, with or without their names, or groups of them as dicts.
        weight_decay: An L2 coefficient or a regularizer, whose term is added to the gradient.
        grad_clip: The gradient clipping, such as a `paddle_moe.ClipGradByGlobalNorm`.
        multi_precision: Whether bf16 and fp16 weights get fp32 master weights. Unlike Paddle's, the
            default is True.
        name: A name for the optimizer, as in Paddle.

    Raises:
        NotImplementedError: An argument of a newer Paddle, such as `maximize`, is not at its
            default. The fused update would not apply it.
    """

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return SGDRule()


class Adam(FusedOptimizer, paddle.optimizer.Adam):
    """Replaces `paddle.optimizer.Adam`, and updates all tensors in one kernel.

    Args:
        learning_rate: A number or a learning rate scheduler.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        epsilon: The number that is added to the root of the second moment.
        parameters: The parameters, with or without their names, or groups of them as dicts.
        weight_decay: An L2 coefficient or a regularizer, whose term is added to the gradient.
        grad_clip: The gradient clipping, such as a `paddle_moe.ClipGradByGlobalNorm`.
        lazy_mode: Whether a sparse gradient updates only its own rows.
        multi_precision: Whether bf16 and fp16 weights get fp32 master weights. Unlike Paddle's, the
            default is True.
        use_multi_tensor: Has no effect, since the update is always fused.
        amsgrad: Whether to use AMSGrad.
        name: A name for the optimizer, as in Paddle.
        compact_state: Whether to halve the state of bf16 weights, as `AdamW` describes.

    Raises:
        NotImplementedError: An argument of a newer Paddle, such as `maximize`, is not at its
            default. The fused update would not apply it.
    """

    takes_compact_state = True

    def __init__(self, *positional: Any, **options: Any) -> None:
        super().__init__(*positional, **options)

    def make_rule(self, option: Option) -> Rule:
        return AdamRule(option)


class AdamW(FusedOptimizer, paddle.optimizer.AdamW):
    """Replaces `paddle.optimizer.AdamW`, and updates all tensors in one kernel.

    **Compact state.** With `compact_state=True`, a bf16 weight has 6 bytes of state in place of 12.

    - Its master weight is stored as the weight plus a signed 16-bit remainder, which together are
      exactly the fp32 value. The weight is the nearest bf16 value, with ties away from zero. An
      fp16 weight keeps a whole fp32 master weight.
    - The moments of all weights but float64 ones are bf16, with stochastic rounding. The arithmetic
      is fp32. The same gradients give the same bits with and without ZeRO, on any number of
      threads, and after a resume.
    - If you overwrite a bf16 parameter, its master weight follows, within half a bf16 ulp.
    - `state_dict` and checkpoints hold whole fp32 master weights. A checkpoint makes them 16 MB or
      one tensor at a time. `state_dict` makes all of them on the host and keeps them until the next
      step, so that a loader may write into them.
    - It works under fleet's ZeRO stage 1, `split_param` and `MixPrecisionOptimizer`. It raises an
      error for bf16 DistTensors, static programs, sparse gradients with `lazy_mode`,
      `use_fusion_storage`, and master weights that something else keeps.

    Args:
        learning_rate: A number or a learning rate scheduler.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        epsilon: The number that is added to the root of the second moment.
        parameters: The parameters, with or without their names, or groups of them as dicts.
        weight_decay: The coefficient of the decoupled weight decay.
        use_lowprecision_moment: Whether to keep the moments as compact state does, with master
            weights or without. Paddle would keep them in the weight's type.
        lr_ratio: A function from a parameter to a factor for its learning rate.
        apply_decay_param_fun: A function from Paddle's name of a parameter to whether it decays.
        grad_clip: The gradient clipping, such as a `paddle_moe.ClipGradByGlobalNorm`.
        lazy_mode: Whether a sparse gradient updates only its own rows.
        multi_precision: Whether bf16 and fp16 weights get fp32 master weights. Unlike Paddle's, the
            default is True.
        amsgrad: Whether to use AMSGrad.
        name: A name for the optimizer, as in Paddle.
        compact_state: Whether to keep compact state. A group cannot set this.

    Raises:
        NotImplementedError: An argument of a newer Paddle, such as `maximize`, is not at its
            default. The fused update would not apply it.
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

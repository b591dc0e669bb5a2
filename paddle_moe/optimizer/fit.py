"""What DistributedOptimizer works with, and the errors for the rest."""

from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_moe import _checks, _paddle
from paddle_moe.clip import ClipGradByGlobalNorm, global_norm
from paddle_moe.layout.layout import Layout, fingerprint, is_pure_data_parallel
from paddle_moe.layout.names import name_of
from paddle_moe.optimizer.fused import Fused

UNDER_FLEET = (
    "DistributedOptimizer reduces and slices the gradients itself. Do not pass it to "
    "fleet.distributed_optimizer."
)


def require_optimizer(optimizer: Any) -> None:
    _checks.instance("optimizer", optimizer, Fused, "a paddle_moe.optimizer.AdamW, Adam or SGD")
    if not paddle.in_dynamic_mode():
        raise NotImplementedError("DistributedOptimizer works in eager mode only.")


def name_of_grad_dtype(grad_dtype: Any) -> str:
    names = ("float32", "bfloat16", "float16")
    given = "float32" if grad_dtype is None else grad_dtype
    known = (name for name in names if given is getattr(paddle, name))
    return _checks.choice("grad_dtype", next(known, given), names)


def require_grad_dtype(grad_dtype: str, parameters: list[Tensor]) -> None:
    if grad_dtype == "float32":
        return
    decorated = set(map(id, _paddle.with_master_grad()))
    for each in (p for p in parameters if p.dtype in _paddle.HALF_TYPES and not p.stop_gradient):
        if id(each) in decorated:
            problem = "amp.decorate was given master_grad=True, which asks for float32"
        elif (own := _paddle.dtype_name(each)) != grad_dtype:
            problem = f"parameter '{name_of(each)}' is {own}"
        else:
            continue
        raise ValueError(f"grad_dtype is '{grad_dtype}', but {problem}. Leave out grad_dtype.")


def require_parameter(parameter: Tensor) -> None:
    is_float = _paddle.dtype_name(parameter) in ("float16", "bfloat16", "float32", "float64")
    if parameter.is_dist() or not is_float or not parameter.is_contiguous():
        raise TypeError(
            f"Parameter '{name_of(parameter)}' must be a contiguous tensor of floats for "
            "DistributedOptimizer. Leave DistTensors to dist.shard_optimizer."
        )


def require_clips(clips: list[Any], layout: Layout) -> None:
    for clip in clips:
        if isinstance(clip, ClipGradByGlobalNorm):
            is_other = clip.layout is not None and fingerprint(clip.layout) != fingerprint(layout)
            if is_other or (clip.moe_group is not None and layout.sharding > 1):
                raise ValueError(
                    f"The clip goes by {clip.layout or 'a moe_group'}, but the optimizer by "
                    f"{layout}. Give the clip that layout, or none."
                )
        elif clip is not None and not isinstance(clip, nn.ClipGradByValue):
            takes_norms = isinstance(clip, nn.ClipGradByGlobalNorm | nn.ClipGradByNorm)
            if layout.sharding > 1 or (takes_norms and not is_pure_data_parallel(layout)):
                raise TypeError(
                    f"{type(clip).__name__} would see only this rank's part of the gradients. Use "
                    "paddle_moe.ClipGradByGlobalNorm, or a subclass of it."
                )


def give_layout(clips: list[Any], layout: Layout) -> None:
    for clip in clips:
        if isinstance(clip, ClipGradByGlobalNorm) and clip.moe_group is None:
            global_norm.expect_our_slices(clip, layout)


def require_wrappers() -> None:
    wrappers = _paddle.fleet_wrappers()
    if wrappers.averages_over or wrappers.zero_over:
        raise TypeError(UNDER_FLEET)

"""Who has called us, where Paddle does not say. All that is read off the stack comes from here."""

from paddle_moe._paddle.callers import (
    FLEET,
    Wrappers,
    client_of_plain_scaler,
    emptied_parameters,
    fleet_wrappers,
    frames,
    running_pipeline,
    spans_of_split_param,
    stock_caller,
)

__all__ = [
    "Wrappers",
    "client_of_plain_scaler",
    "emptied_parameters",
    "fleet_wrappers",
    "running_pipeline",
    "spans_of_split_param",
    "stock_caller",
]
PADDLEFORMERS = ("paddleformers.", "paddlefleet.")  # it has been merged into the second package
_UNSCALING = ("_unscale", "unscale_method")  # fleet and its helpers put in the second


def in_whole_step() -> bool:
    return any(frames("paddle.", "step"))


def in_stock_step() -> bool:
    """Whether an optimizer or a scaler of Paddle's is collecting gradients."""
    return any(frames("paddle.", "step", "minimize", "unscale_", *_UNSCALING))


def in_scaler() -> bool:
    return any(frames("paddle.", *_UNSCALING))


def in_gradient_helper() -> bool:
    return any(frames("paddle.nn.", "zero_grad", "clip_grad_norm_", "clip_grad_value_"))


def in_group_sharded_step() -> bool:
    """Whether fleet's ZeRO stage 2 or 3 is stepping."""
    return any(frames(FLEET + "meta_parallel.sharding.group_sharded"))


def in_paddleformers_trainer() -> bool:
    return any(frames(tuple(f"{each}trainer." for each in PADDLEFORMERS), "__init__"))


def in_replay() -> bool:
    """Whether this forward is a recomputed one."""
    return backward_depth() > 0 or any(frames(FLEET + "recompute.", "backward", "unpack"))


def backward_depth() -> int:
    """0 outside a backward pass, and 2 or more inside that of a recomputed part."""
    packages = ("paddle.base.dygraph.tensor_patch_methods", "paddle.autograd.backward_mode")
    return sum(1 for package in packages for _ in frames(package, "backward"))

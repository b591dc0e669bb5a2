"""Reads the call stack, for `interop` alone. Every search goes to its top."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import paddle

from paddle_moe._paddle.fleet import slices_of
from paddle_moe._paddle.optimizers import Optimizer, ParamGroup, innermost

FLEET = "paddle.distributed.fleet."


@dataclass
class Wrappers:
    """What fleet does around this step."""

    averages_over: list[int] = field(default_factory=list)  # every gradient, whatever its marks
    zero_over: list[int] = field(default_factory=list)
    divided: list[paddle.Tensor] = field(default_factory=list)  # by ZeRO, with other ranks' too
    # By name, the parameters behind the slices of `split_param`, which drop most marks.
    whole: dict[str, paddle.Tensor] = field(default_factory=dict)
    fused: list[paddle.Tensor] = field(default_factory=list)  # which reach a clip as flat buffers


def frames(package: str | tuple[str, ...], *names: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_named = not names or frame.f_code.co_name in names
        if is_named and frame.f_globals.get("__name__", "").startswith(package):
            yield frame
        frame = frame.f_back


def client_of_plain_scaler(*methods: str) -> Any | None:
    """The optimizer in such a call of a GradScaler that knows nothing of `main_grad`."""
    for frame in frames("paddle.amp.grad_scaler", *methods):
        scaler = frame.f_locals["self"]
        # Fleet puts its own method on the object, which `unscale_` passes by.
        is_fleets = "_unscale" in vars(scaler) and frame.f_code.co_name != "_unscale"
        is_plain = type(scaler)._unscale is paddle.amp.GradScaler._unscale
        if scaler._enable and is_plain and not is_fleets:
            return frame.f_locals["optimizer"]
    return None


def stock_caller() -> tuple[Optimizer, Any] | None:
    """The optimizer of Paddle's that is calling a clip, and its group's `grad_clip`, if any."""
    for frame in frames("paddle.optimizer.", "_apply_optimize", "apply_gradients"):
        names = frame.f_locals
        group: ParamGroup = names["params_grads"] if isinstance(names["params_grads"], dict) else {}
        return innermost(names["self"]), group.get("grad_clip")
    return None


def fleet_wrappers() -> Wrappers:
    found = Wrappers()
    for frame in frames(FLEET + "meta_optimizers.", "step", "minimize"):
        fields = getattr(frame.f_locals.get("self"), "__dict__", {})
        if fields.get("_dp_enable"):
            found.averages_over = fields["_hcg"].get_data_parallel_group().ranks
        if "_sharding_world_size" in fields:
            found.zero_over = fields["_hcg"].get_sharding_parallel_group().ranks
            found.divided = [p for p in fields["_parameter_list"] if isinstance(p, paddle.Tensor)]
        if "_slice_params" in fields:
            found.whole = {parameter.name: parameter for parameter in fields["_parameter_list"]}
        if fields.get("tensor_fusion") and fields.get("fuse_optimizer"):
            found.fused = fields["_origin_parameter_list"]
    return found


def spans_of_split_param() -> dict[str, range]:
    """By name, the elements of each parameter that this rank's slice stands for."""
    for frame in frames(FLEET + "meta_optimizers.", "step", "minimize"):
        if hasattr(owner := frame.f_locals.get("self"), "__dict__") and (own := slices_of(owner)):
            return {each.whole.name: each.span for each in own}
    return {}


def running_pipeline() -> Any | None:
    """The model whose schedule, or whose `train_batch`, we are inside."""
    for frame in frames(FLEET + "meta_parallel.", "_forward_step", "train_batch"):
        return getattr(frame.f_locals.get("self"), "_layers", None)
    return None


def emptied_parameters() -> frozenset[str]:
    """The names of those whose memory `split_param` frees between steps, to fill from masters."""
    for frame in frames(FLEET + "meta_optimizers.", "step"):
        fields = getattr(frame.f_locals.get("self"), "__dict__", {})
        if colors := fields.get("clear_color"):
            by_color = fields["_color_to_comm_buffer_list"]
            buffers = (each for color in colors for each in by_color.get(color, ()))
            return frozenset(parameter.name for each in buffers for parameter in each.params)
    return frozenset()

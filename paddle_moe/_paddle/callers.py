"""Who has called a clip. This is the only module that looks up the stack.

Paddle hands a clip nothing but pairs. It does not say which optimizer asks, whether more groups
will follow, or what fleet's wrappers do around the step. Every search goes to the top of the stack.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import paddle

from paddle_moe._paddle.optimizers import ParamGroup, innermost

_FLEET = "paddle.distributed.fleet."


@dataclass(frozen=True)
class ClipCall:
    optimizer: Any
    grad_clip: Any  # what it has called for one of its groups; None if it has no groups
    in_whole_step: bool  # whether every group gets its turn, in order
    main_grad_first: bool = False


@dataclass
class Wrappers:
    """What fleet, and a GradScaler, do around this step."""

    averages_over: list[int] = field(default_factory=list)  # every gradient, whatever its marks
    zero_over: list[int] = field(default_factory=list)
    divided: list[paddle.Tensor] = field(default_factory=list)  # by ZeRO, with other ranks' too
    # By name, the parameters behind the slices of `split_param`, which drop most marks.
    whole: dict[str, paddle.Tensor] = field(default_factory=dict)
    fused: list[paddle.Tensor] = field(default_factory=list)  # which reach a clip as flat buffers
    leaves_main_grad_scaled: bool = False

    def takes_for_copies(self, parameter: paddle.Tensor) -> set[int]:
        """The ranks whose gradients of that parameter get mixed with this one's."""
        color = getattr(parameter, "color", None)
        own_group = color.get("group") if self.whole and isinstance(color, dict) else None
        return {*self.averages_over, *(self.zero_over if own_group is None else own_group.ranks)}


_announced: ContextVar[ClipCall | None] = ContextVar("clip call", default=None)


@contextmanager
def announcing(call: ClipCall) -> Iterator[None]:
    """For our own optimizers, which need not be searched for."""
    token = _announced.set(call)
    try:
        yield
    finally:
        _announced.reset(token)


def _frames(package: str, *names: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_named = not names or frame.f_code.co_name in names
        if is_named and frame.f_globals.get("__name__", "").startswith(package):
            yield frame
        frame = frame.f_back


def in_whole_step() -> bool:
    return any(_frames("paddle.", "step"))


def in_scaler() -> bool:
    """Fleet and its helpers put their own `unscale_method` on a GradScaler."""
    return any(_frames("paddle.", "_unscale", "unscale_method"))


def in_gradient_helper() -> bool:
    return any(_frames("paddle.nn.", "zero_grad", "clip_grad_norm_", "clip_grad_value_"))


def client_of_plain_scaler(*methods: str) -> Any | None:
    """The optimizer in such a call of a GradScaler that knows nothing of `main_grad`."""
    for frame in _frames("paddle.amp.grad_scaler", *methods):
        scaler = frame.f_locals["self"]
        # Fleet puts its own method on the object, which `unscale_` passes by.
        is_fleets = "_unscale" in vars(scaler) and frame.f_code.co_name != "_unscale"
        is_plain = type(scaler)._unscale is paddle.amp.GradScaler._unscale
        if scaler._enable and is_plain and not is_fleets:
            return frame.f_locals["optimizer"]
    return None


def clip_call() -> ClipCall | None:
    """None if no optimizer is asking."""
    if (call := _announced.get()) is not None:
        return call
    for frame in _frames("paddle.optimizer.", "_apply_optimize", "apply_gradients"):
        names = frame.f_locals
        group: ParamGroup = names["params_grads"] if isinstance(names["params_grads"], dict) else {}
        return ClipCall(innermost(names["self"]), group.get("grad_clip"), in_whole_step())
    return None


def fleet_wrappers() -> Wrappers:
    found = Wrappers()
    for frame in _frames(_FLEET + "meta_optimizers.", "step", "minimize"):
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
    if (stepped := client_of_plain_scaler("step", "minimize")) is not None:
        is_shown = getattr(innermost(stepped), "shows_main_grad_to_scalers", False)
        found.leaves_main_grad_scaled = bool(found.zero_over) or not is_shown
    return found


def in_group_sharded_step() -> bool:
    """Under fleet's ZeRO stage 2 or 3."""
    return any(_frames(_FLEET + "meta_parallel.sharding.group_sharded"))


def in_paddleformers_trainer() -> bool:
    return any(_frames("paddleformers.trainer.", "__init__"))


def running_pipeline() -> Any | None:
    """The model whose schedule, or whose `train_batch`, we are inside."""
    for frame in _frames(_FLEET + "meta_parallel.", "_forward_step", "train_batch"):
        return getattr(frame.f_locals.get("self"), "_layers", None)
    return None


def emptied_parameters() -> frozenset[str]:
    """The names of those whose memory `split_param` frees between steps, to fill from masters."""
    for frame in _frames(_FLEET + "meta_optimizers.", "step"):
        fields = getattr(frame.f_locals.get("self"), "__dict__", {})
        if colors := fields.get("clear_color"):
            by_color = fields["_color_to_comm_buffer_list"]
            buffers = (each for color in colors for each in by_color.get(color, ()))
            return frozenset(parameter.name for each in buffers for parameter in each.params)
    return frozenset()

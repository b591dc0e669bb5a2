"""Reads the call stack, which is the only way to learn who has called a clip or an optimizer.

A public call reads it once, at its entry, with `find_callers`. The rest is for hooks.
"""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import paddle

from paddle_moe._paddle.fleet import slices_of
from paddle_moe._paddle.optimizers import Optimizer, innermost

PADDLEFORMERS = ("paddleformers.", "paddlefleet.")  # it has been merged into the second package
_FLEET = "paddle.distributed.fleet."
_STEPS, _PIPELINE_STEPS = ("step", "minimize"), ("_forward_step", "train_batch")
_UNSCALING = ("_unscale", "unscale_method")  # fleet and its helpers put in the second


@dataclass
class FleetWrappers:
    """Describes what fleet's optimizer wrappers do around a step. Its lists are made on demand."""

    optimizers: list[Any] = field(default_factory=list)  # from the inside out

    @cached_property
    def dp_ranks(self) -> list[int]:
        """The ranks that fleet averages every gradient over, whatever its attributes say."""
        fields = self._with("_dp_enable")
        return fields["_hcg"].get_data_parallel_group().ranks if fields else []

    @cached_property
    def zero_ranks(self) -> list[int]:
        fields = self._with("_sharding_world_size")
        return fields["_hcg"].get_sharding_parallel_group().ranks if fields else []

    @cached_property
    def zero_parameters(self) -> list[paddle.Tensor]:
        """All that fleet's ZeRO partitions, those of other ranks included."""
        listed = self._with("_sharding_world_size").get("_parameter_list", ())
        return [each for each in listed if isinstance(each, paddle.Tensor)]

    @cached_property
    def unsplit(self) -> dict[str, paddle.Tensor]:
        """By name, the parameters behind the slices of `split_param`, which drop attributes."""
        return {each.name: each for each in self._with("_slice_params").get("_parameter_list", ())}

    @cached_property
    def fused(self) -> list[paddle.Tensor]:
        """The parameters that reach a clip inside the flat buffers of `tensor_fusion`."""
        fields = self._with("tensor_fusion")
        return fields["_origin_parameter_list"] if fields.get("fuse_optimizer") else []

    def spans(self) -> dict[str, range]:
        """By name, the elements of each parameter that its slice on this rank stands for."""
        slices = next(filter(None, map(slices_of, self.optimizers)), [])
        return {each.whole.name: each.span for each in slices}

    def freed_colors(self) -> frozenset[object]:
        return frozenset(self._with("clear_color").get("clear_color", ()))

    def freed_names(self) -> frozenset[str]:
        """The parameters that `split_param` frees between steps, and fills from master weights."""
        by_color = self._with("clear_color").get("_color_to_comm_buffer_list", {})
        buffers = (b for color in self.freed_colors() for b in by_color.get(color, ()))
        return frozenset(parameter.name for each in buffers for parameter in each.params)

    def _with(self, name: str) -> dict[str, Any]:
        return next((vars(each) for each in self.optimizers[::-1] if vars(each).get(name)), {})


@dataclass(slots=True)
class Callers:
    """Lists Paddle's optimizers, wrappers, scalers and pipelines that are on the call stack."""

    optimizer: Optimizer | None = None  # that is calling a clip
    group_clip: object = None  # the `grad_clip` of the group that it is clipping, if it has groups
    in_whole_step: bool = False  # so that every group gets its turn, in order
    in_zero_stage_2_or_3: bool = False
    in_unscale: bool = False
    # The optimizers that a GradScaler which knows nothing of `main_grad` is stepping or unscaling.
    scaler_steps: Any = None
    scaler_unscales: Any = None
    pipeline: Any = None  # the model whose schedule, or whose `train_batch`, is running
    fleet: FleetWrappers = field(default_factory=FleetWrappers)


def find_callers() -> Callers:
    """Walks the stack once. Of several candidates, the innermost counts."""
    found = Callers()
    for module, function, frame in _frames("paddle."):
        found.in_whole_step |= function == "step"
        found.in_unscale |= function in _UNSCALING
        if module.startswith("paddle.optimizer."):
            if function in ("_apply_optimize", "apply_gradients") and found.optimizer is None:
                given = frame.f_locals["params_grads"]
                found.optimizer = innermost(frame.f_locals["self"])
                found.group_clip = given.get("grad_clip") if isinstance(given, dict) else None
        elif module == "paddle.amp.grad_scaler" and function in (*_STEPS, "_unscale"):
            name = "scaler_unscales" if function == "_unscale" else "scaler_steps"
            if getattr(found, name) is None:
                setattr(found, name, _client_of_plain_scaler(frame))
        elif module.startswith(_FLEET + "meta_optimizers.") and function in _STEPS:
            if hasattr(wrapper := frame.f_locals.get("self"), "__dict__"):
                found.fleet.optimizers.append(wrapper)
        elif module.startswith(_FLEET + "meta_parallel.sharding.group_sharded"):
            found.in_zero_stage_2_or_3 = True
        elif module.startswith(_FLEET + "meta_parallel.") and function in _PIPELINE_STEPS:
            own = getattr(frame.f_locals.get("self"), "_layers", None)
            found.pipeline = own if found.pipeline is None else found.pipeline
    return found


def in_paddles_step() -> bool:
    """Whether an optimizer or a scaler of Paddle's is collecting gradients."""
    return bool(_count("paddle.", *_STEPS, "unscale_", *_UNSCALING))


def in_gradient_helper() -> bool:
    return bool(_count("paddle.nn.", "zero_grad", "clip_grad_norm_", "clip_grad_value_"))


def in_paddleformers_trainer() -> bool:
    return bool(_count(tuple(f"{each}trainer." for each in PADDLEFORMERS), "__init__"))


def in_recomputation() -> bool:
    """Whether this forward is one that activation recomputation repeats."""
    return bool(backward_depth() or _count(_FLEET + "recompute.", "backward", "unpack"))


def backward_depth() -> int:
    """0 outside a backward pass, and 2 or more inside that of a recomputed part."""
    packages = ("paddle.base.dygraph.tensor_patch_methods", "paddle.autograd.backward_mode")
    return _count(packages, "backward")


def is_creating_graph() -> bool:
    """Whether this backward is that of a `paddle.grad` with `create_graph=True`."""
    frames = _frames("paddle.base.dygraph.base")
    return any(name == "grad" and frame.f_locals["create_graph"] for _, name, frame in frames)


def _count(packages: str | tuple[str, ...], *functions: str) -> int:
    return sum(function in functions for _, function, _ in _frames(packages))


def _frames(packages: str | tuple[str, ...]) -> list[tuple[str, str, FrameType]]:
    """The module, function and frame of each call in these packages, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (module := frame.f_globals.get("__name__", "")).startswith(packages):
            found.append((module, frame.f_code.co_name, frame))
        frame = frame.f_back
    return found


def _client_of_plain_scaler(frame: FrameType) -> Any:
    scaler = frame.f_locals["self"]
    # Fleet puts its own method on the object, which `unscale_` passes by.
    is_fleets = "_unscale" in vars(scaler) and frame.f_code.co_name != "_unscale"
    is_plain = type(scaler)._unscale is paddle.amp.GradScaler._unscale and not is_fleets
    return frame.f_locals["optimizer"] if scaler._enable and is_plain else None

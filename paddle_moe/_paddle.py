"""Every reach into Paddle's private API, and every difference between its versions."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ImportError(
        "paddle_moe needs Paddle, and does not choose a build for you. "
        "Install paddlepaddle (as the [cpu] extra does) or paddlepaddle-gpu."
    ) from error

from paddle.base import core
from paddle.nn.clip import ClipGradBase, merge_selected_rows

__all__ = ["ClipGradBase"]

HOST = -1  # as a device number, where the others are GPUs
HALF_TYPES = (paddle.float16, paddle.bfloat16)


def build_name() -> str:
    version = paddle.version
    kind = "CPU" if version.cuda_version == "False" else f"CUDA {version.cuda_version}"
    return f"Paddle {version.full_version} ({kind}, commit {version.commit[:10]})"


def register_custom_ops(library: str) -> None:
    core.load_op_meta_info_and_register_op(library)


def run_custom_op(name: str, *arguments: object) -> list[Any]:
    run = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
    return list(run(name, *arguments))


def current_device() -> int:
    place = paddle.base.framework._current_expected_place()
    return place.get_device_id() if isinstance(place, core.CUDAPlace) else HOST


def dtype_name(tensor: paddle.Tensor) -> str:
    names = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
    name = tensor.dtype.name.lower()
    return names.get(name, name)


def is_freed(tensor: paddle.Tensor) -> bool:
    if tensor._is_initialized() or tensor.is_dist():
        return False
    return not tensor.is_dense() or 0 not in tensor.shape


def merged_rows(gradient: paddle.Tensor) -> paddle.Tensor:
    """The values of a SelectedRows gradient, with repeated rows added up."""
    return merge_selected_rows(gradient)._get_tensor_from_selected_rows()


def stored_rows(gradient: paddle.Tensor) -> paddle.Tensor:
    """The values of a SelectedRows gradient as they are, sharing its memory."""
    return gradient._get_tensor_from_selected_rows()


def rows_as_dense(gradient: paddle.Tensor, parameter: paddle.Tensor) -> paddle.Tensor:
    zeros = paddle.zeros(parameter.shape, gradient.dtype)
    return paddle.index_add(zeros, paddle.to_tensor(gradient.rows()), 0, stored_rows(gradient))


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main_grad is None else main_grad


def set_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = gradient
    else:
        parameter._copy_gradient_from(gradient)


def fleet_topology() -> Any | None:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    return getattr(paddle.distributed.fleet.fleet, "_hcg", None)


def _callers(function_name: str, depth: int) -> Iterator[dict[str, Any]]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(depth):
        if frame is None:
            return
        if frame.f_code.co_name == function_name:
            yield frame.f_locals
        frame = frame.f_back


def optimizer_clipping_by_group() -> Any | None:
    """The optimizer up the stack, if it is handing one of its several groups to its clip."""
    for names in _callers("_apply_optimize", depth=6):
        if isinstance(names.get("params_grads"), dict) and len(param_groups(names["self"])) > 1:
            return names["self"]
    return None


def whole_parameters() -> dict[str, paddle.Tensor]:
    """By name, the parameters behind the slices that a sharding optimizer up the stack steps.

    Its slices drop most marks.
    """
    for names in _callers("step", depth=24):
        fields = getattr(names.get("self"), "__dict__", {})
        if "_slice_params" in fields:
            return {parameter.name: parameter for parameter in fields["_parameter_list"]}
    return {}


def innermost(optimizer: Any) -> Any:
    """The optimizer inside fleet's and auto-parallel's wrappers."""
    while "_inner_opt" in getattr(optimizer, "__dict__", ()):
        optimizer = optimizer._inner_opt
    return optimizer


def param_groups(optimizer: Any) -> list[dict[str, Any]]:
    """The live list of an optimizer's groups, or an empty one if it was given plain parameters."""
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else []


def clip_of(optimizer: Any) -> Any:
    return optimizer._grad_clip


def set_clip(optimizer: Any, clip: ClipGradBase) -> None:
    optimizer._grad_clip = optimizer._default_dict["grad_clip"] = clip  # also for later groups


def calling_optimizer() -> Any | None:
    """The optimizer up the stack that has called a clip."""
    for function_name in ("_apply_optimize", "apply_gradients"):
        for names in _callers(function_name, depth=8):
            return innermost(names["self"])
    return None


def fails_on_no_gradients(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_use_multi_tensor", False))


def optimizer_has_detour() -> bool:
    """Whether a mode is on in which Paddle's `_apply_optimize` swaps or drops the gradients."""
    automatic = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    fully_sharded = sys.modules.get("paddle.distributed.auto_parallel.fully_shard_fusion")
    return bool(
        getattr(paddle.optimizer.optimizer, "g_shard_bypass_dygraph_optimizer", False)
        or (automatic and automatic.in_auto_dp_mode())
        or (fully_sharded and fully_sharded.get_fsdp_context() is not None)
    )


def skip_flag(optimizer: Any) -> Any:
    """What GradScaler has left on an optimizer: None, a bool or a tensor."""
    return optimizer._get_auxiliary_var("found_inf")


def set_skip_flag(optimizer: Any, flag: Any) -> None:
    optimizer._set_auxiliary_var("found_inf", flag)


def local_shard(tensor: paddle.Tensor) -> paddle.Tensor | None:
    """What this rank holds of a tensor, sharing its memory; None if it holds nothing."""
    if not tensor.is_dist():
        return tensor
    if paddle.distributed.get_rank() not in tensor.process_mesh.process_ids:
        return None
    return None if 0 in tensor._local_shape else tensor._local_value()


def is_static_value(value: object) -> bool:
    return not paddle.in_dynamic_mode() and isinstance(value, paddle.pir.Value)


def new_persistable(name: str, fill: float, like: Any) -> tuple[Any, str]:
    """A value of a static program that lasts from run to run, and its name in the scope."""
    name = paddle.utils.unique_name.generate(name)
    options = {"initializer": paddle.nn.initializer.Constant(fill), "dist_attr": like.dist_attr()}
    return paddle.pir.core.create_persistable_value(like.dtype, like.shape, name, **options), name


def read_persistable(name: str) -> float | None:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return float(numpy.array(variable.get_tensor()).item())


def stepped_parameters(optimizer: Any) -> list[tuple[paddle.Tensor, dict[str, Any]]]:
    """Each with its group, which is empty if the optimizer has none."""
    groups = param_groups(optimizer)
    if not groups:
        return [(parameter, {}) for parameter in optimizer._parameter_list]
    return [(parameter, group) for group in groups for parameter in group["params"]]


def uses_master(optimizer: Any, parameter: paddle.Tensor) -> bool:
    return getattr(optimizer, "_multi_precision", False) and parameter.dtype in HALF_TYPES


def state_slots(optimizer: Any, parameter: paddle.Tensor) -> dict[str, tuple[dict[str, Any], str]]:
    """For "master" and each accumulator that a parameter has: the dict it is in, and its key."""
    slots, key = {}, parameter.name
    if uses_master(optimizer, parameter) and key in optimizer._master_weights:
        slots["master"] = optimizer._master_weights, key
        key = optimizer._master_weights[key].name
    prefix = f"{optimizer._name}_" if optimizer._name is not None else ""
    for name, held in optimizer._accumulators.items():
        if key in held:
            slots[name.removeprefix(prefix)] = held, key
    return slots


def create_state(optimizer: Any, parameter: paddle.Tensor, group: dict[str, Any]) -> None:
    """Does nothing if it exists."""
    if optimizer.helper is None:
        optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
    block = paddle.base.framework.default_main_program().global_block()
    optimizer._create_accumulators(
        block, {**group, "params": [parameter]} if group else [parameter]
    )


def drop_state(optimizer: Any, parameter: paddle.Tensor) -> None:
    for held, key in state_slots(optimizer, parameter).values():
        del held[key]
    for name in ("_already_create_accumulator", "_already_create_accumulater"):  # as in 2.6
        getattr(optimizer, name, set()).discard(parameter.name)


def scheduler_of(optimizer: Any) -> Any | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def new_parameter(value: paddle.Tensor) -> paddle.Tensor:
    return paddle.base.framework.EagerParamBase.from_tensor(value)


def take_over(parameter: paddle.Tensor, other: paddle.Tensor) -> None:
    """Gives a parameter the values, shape and attributes of another. It stays the same object."""
    parameter.clear_gradient(False)
    other._share_underline_tensor_to(parameter)
    vars(parameter).update(vars(other))


def from_numpy(array: Any, like: paddle.Tensor) -> paddle.Tensor:
    """Inverts `like.numpy()`, which gives integers for the types that NumPy lacks."""
    tensor = paddle.to_tensor(array, place=like.place)
    return tensor if tensor.dtype == like.dtype else tensor.view(like.dtype)

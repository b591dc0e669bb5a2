"""Updates the tensors that the fused kernel cannot take as they are, one by one from Paddle.

Those are DistTensors, strided or offloaded tensors, custom regularizers, sparse gradients and
static programs.
"""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.optimizers import ParamGroup, rate_in_program, run_stock_update, skip_flag
from paddle_moe._paddle.runtime import HOST, current_device, is_static_value
from paddle_moe._paddle.tensors import (
    contiguous,
    copy_into,
    device_of,
    dtype_name,
    local_shard,
    on_device,
)
from paddle_moe.layout import meshes
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step_inputs import KERNEL_FIELDS, StepInputs


class StagedUpdate:
    """Runs the fused kernel on dense local copies of such tensors, and copies the results back."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._updater = ops.Updater(state.rule.kernel or ops.UpdateRule.SGD)
        self._items: list[Any] = []
        self._moved: list[tuple[Tensor, Tensor]] = []  # (original, its updated copy)

    def add(
        self, inputs: StepInputs, parameter: Tensor, gradient: Tensor, group: ParamGroup
    ) -> None:
        """Queues a tensor, whose `gradient` is clipped and regularised already."""
        try:
            is_offloaded = self._add(inputs, parameter, gradient, group)
        except BaseException:
            self._items, self._moved = [], []  # or the next step would apply these twice
            raise
        # Copies of all that is offloaded may not fit. With last_idx, Paddle is about to gather it.
        if is_offloaded or inputs.by_paddles_pass or hasattr(parameter, "last_idx"):
            self.flush(inputs)

    def flush(self, inputs: StepInputs) -> None:
        items, moved, self._items, self._moved = self._items, self._moved, [], []
        if items:
            self._updater.load_items(items)
            self._updater.run((inputs.rate, None, None, None))
        for original, updated in moved:
            if original.is_dist():
                updated = meshes.placed(updated, original.process_mesh, original.placements)
            if (target := local_shard(original)) is not None:
                copy_into(target, local_shard(updated))

    def _add(
        self, inputs: StepInputs, parameter: Tensor, gradient: Tensor, group: ParamGroup
    ) -> bool:
        if parameter.is_dist():
            mesh, placements = self._align_state(parameter)
            weight = meshes.placed(parameter, mesh, placements)
            gradient = meshes.placed(gradient, mesh, placements)
        else:
            weight = contiguous(parameter)
        if weight is not parameter:
            self._moved.append((parameter, weight))
        if (local_weight := local_shard(weight)) is None:
            return False

        device, own = device_of(local_weight), self._state.of(parameter)
        given = {f: local_shard(each) for f, each in (own | {"": gradient}).items()}
        beside = {field: on_device(each, device) for field, each in given.items()}
        copied = [field for field in given if given[field] is not beside[field]]
        self._moved += [(given[field], beside[field]) for field in copied if field]
        how = inputs.options_of(parameter, beside, regularizes=False)
        settings = self._state.rule.kernel_settings(inputs.option(group))
        self._items.append((parameter, local_weight, contiguous(beside[""]), how, settings))
        return bool(copied)

    def _align_state(self, parameter: Tensor) -> tuple[Any, list[Any]]:
        """Puts it all in one placement, which under ZeRO is finer than the parameter's."""
        own = self._state.of(parameter)
        arrays = {field: own[field] for field in KERNEL_FIELDS[:4] if field in own}
        leader = next((each for each in reversed(arrays.values()) if each.is_dist()), parameter)
        mesh, placements = leader.process_mesh, leader.placements
        for field, array in arrays.items():
            self._state.replace(parameter, field, meshes.placed(array, mesh, placements))
        return mesh, placements


def require_steppable(
    inputs: StepInputs, state: State, group: ParamGroup, parameter: Tensor
) -> None:
    if state.rule.is_dithered and inputs.option(group)("lazy_mode"):
        raise NotImplementedError(
            f"Parameter '{spec_of(parameter).name}' has a sparse gradient, and lazy_mode needs "
            "float32 moments. Leave out lazy_mode, or compact_state and use_lowprecision_moment."
        )
    is_regularized = inputs.optimizer.regularization is not None
    is_adam = not isinstance(inputs.optimizer, paddle.optimizer.SGD)
    if is_adam and (is_regularized or inputs.rate_ratio(parameter) != 1):
        option = "weight_decay" if is_regularized else "lr_ratio"
        raise RuntimeError(
            f"Parameter '{spec_of(parameter).name}' has a sparse gradient, for which Paddle's Adam "
            f"has no {option}. Leave out {option}, or use sparse=False."
        )


def stays_sparse(inputs: StepInputs, state: State, group: ParamGroup) -> bool:
    """Whether Paddle's kernel can step it. Its AdamW misreads such a gradient as a dense one."""
    is_adamw = isinstance(inputs.optimizer, paddle.optimizer.AdamW)
    return not state.rule.is_dithered and (not is_adamw or bool(inputs.option(group)("lazy_mode")))


def update(
    inputs: StepInputs, state: State, group: ParamGroup, parameter: Tensor, *hook: Any
) -> None:
    """Steps a sparse gradient. `hook` has the arguments of Paddle's `_append_optimize_op`."""
    state.before_saving(parameter, group)
    how = inputs.options_of(parameter, fields := state.of(parameter), regularizes=False)
    if decay := how.decays * state.rule.kernel_settings(inputs.option(group)).decay:
        weights = [each for each in (parameter, fields.get("master")) if each is not None]
        ops.scale_(weights, 1 - inputs.rate * how.rate_scale * decay)
    is_sgd = isinstance(inputs.optimizer, paddle.optimizer.SGD)
    kind = paddle.optimizer.SGD if is_sgd else paddle.optimizer.Adam
    run_stock_update(kind, inputs.optimizer, *hook)


def append_update(
    inputs: StepInputs, state: State, group: ParamGroup, parameter: Any, gradient: Any
) -> bool:
    """Returns False where Paddle cannot run a custom op in place, so that its own must serve."""
    own, ratio = list(map(state.of(parameter).get, KERNEL_FIELDS)), inputs.rate_ratio(parameter)
    if not state.rule.op_name or not _fits(inputs, group, [parameter, *own[:4]], gradient):
        if state.rule.is_dithered and own[1] is not None and dtype_name(own[1]) == "bfloat16":
            raise NotImplementedError(
                f"Parameter '{parameter.name}' needs Paddle's own op in this program, under which "
                "a bfloat16 moment cannot fall. Leave out use_lowprecision_moment."
            )
        if ratio != 1 and current_device() == HOST:
            raise NotImplementedError(
                f"Parameter '{parameter.name}' needs Paddle's own op in this program, which has no "
                "lr_ratio on the CPU. Give it a ratio of 1."
            )
        return False
    rate = rate_in_program(inputs.optimizer, parameter, gradient)
    flag = skip_flag(inputs.optimizer)
    flag = flag if is_static_value(flag) else paddle.full([1], bool(flag), "bool")
    decay, *rest = state.rule.kernel_settings(inputs.option(group))
    tensors = parameter, gradient, rate if ratio == 1 else rate * ratio, own, flag
    ops.update_in_program(state.rule.op_name, *tensors, (*rest, decay * inputs.decays(parameter)))
    return True


def _fits(inputs: StepInputs, group: ParamGroup, arrays: list[Any], gradient: Any) -> bool:
    if not is_static_value(arrays[0]) or gradient.is_selected_row_type():
        return False
    if any(is_static_value(inputs.option(group)(n)) for n in ("beta1", "beta2", "epsilon")):
        return False  # they are attributes of our op
    distributed = (each for each in arrays if each is not None and each.is_dist())
    mappings = {tuple(each.dist_attr().dims_mapping) for each in distributed}
    # It takes a 0-d input for a missing one, and would update a resharded copy.
    return arrays[0].ndim > 0 and len(mappings) <= 1

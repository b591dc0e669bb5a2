"""Applies an update rule to the parameter groups that share a clip.

| Tensors                                                 | Way                              |
| dense and contiguous, on the weight's device            | one call to the rule's kernel    |
| DistTensors, strided, offloaded, the user's regularizer | Paddle's pass, then StagedUpdate |
| sparse gradients                                        | Paddle's pass, then fallbacks.py |
| Muon's matrices                                         | muon/, before that call          |
| any, if the rule has no kernel                          | the rule's `apply`, one by one   |
"""

from collections import defaultdict
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _checks, ops
from paddle_moe._paddle.optimizers import ParamGroup, fuse_state, param_groups, run_update_pass
from paddle_moe._paddle.tensors import (
    cast,
    contiguous,
    is_strided,
    rows_as_dense,
    set_own_gradient,
    widened,
)
from paddle_moe.clip.context import Gradients, Pair
from paddle_moe.clip.result import ClipResult
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.state_tensor import reset_overwritten_master
from paddle_moe.optimizer import fallbacks
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step_inputs import ParamOptions, StepInputs
from paddle_moe.optimizer.update_rules import Granularity, Option


class UpdateLaunch(NamedTuple):
    """Holds a loaded kernel table, and the arguments to run it with."""

    updater: ops.Updater
    # The rate, the clip's result, a skip flag, and the table that has AdaGC's coefficients.
    inputs: tuple[float, Tensor | None, Tensor | bool | None, ops.GradientTable | None]


class _CallbackResults:
    """Remembers what `lr_ratio` and `apply_decay_param_fun` returned, as either may change."""

    def __init__(self) -> None:
        self._parameters: dict[str, Tensor] = {}
        self._ratios: dict[str, object] = {}
        self._decays: dict[str, object] = {}

    def note(self, inputs: StepInputs, parameter: Tensor) -> None:
        if inputs.lr_ratio is not None:
            self._parameters[parameter.name] = parameter
            self._ratios[parameter.name] = inputs.rate_ratio(parameter)
        if inputs.decay_function is not None:
            self._decays[parameter.name] = inputs.decays(parameter)

    def have_changed(self, inputs: StepInputs) -> bool:
        ratios = list(map(inputs.lr_ratio, self._parameters.values()))
        decays = list(map(bool, map(inputs.decay_function, self._decays)))
        return ratios != list(self._ratios.values()) or decays != list(self._decays.values())


class Update:
    """Updates the groups that share a clip, and keeps the table that the kernel reads."""

    def __init__(self, state: State) -> None:
        self._state, self._rule = state, state.rule
        self.updater = ops.Updater(state.rule.kernel or ops.UpdateRule.SGD)
        self._signature: tuple[object, ...] = ()
        self._answers = _CallbackResults()
        self._groups: list[ParamGroup] = []
        # What the kernel cannot take, with its group's index. The clip must scale those itself.
        self.left_out: list[tuple[Tensor, Tensor, int]] = []

    def load(self, inputs: StepInputs, groups: list[ParamGroup], gradients: Gradients) -> None:
        """Checks every tensor and makes what state is missing. It changes no weight."""
        state, updater, self.left_out = self._state, self.updater, []
        if inputs.pairs is not None and not groups[0] and param_groups(inputs.optimizer):
            groups, gradients = _in_their_groups(inputs, gradients)
        self._groups = groups

        def ask(parameter: Tensor, index: int) -> ParamOptions | None:
            if not inputs.fits_a_kernel(parameter):
                state.tensors(parameter)  # which raises for a cast that it cannot follow
                if state.compacts(parameter):
                    state.create(parameter, groups[index])  # which raises for a DistTensor
                return None
            _checks.has_storage(f"Parameter '{spec_of(parameter).name}'", parameter)
            if state.compacts(parameter):
                _require_own_master(inputs, parameter)
            state.create(parameter, groups[index])
            self._answers.note(inputs, parameter)
            how = inputs.options_of(parameter, state.of(parameter), state.spans.get(parameter.name))
            how = how._replace(matrix=self._rule.matrix_number(parameter))
            return None if how.matrix >= 0 and (how.l1 or how.l2) else how

        if self._rule.kernel is None:
            return self._load_each(inputs, groups, gradients)
        signature = (*inputs.signature, id(state.spans))
        if signature != self._signature or self._answers.have_changed(inputs):
            self._answers = _CallbackResults()
            self._signature, self._spans = signature, state.spans  # kept, so that its id is too
            updater.forget()
        settings = self._rule.settings_of(list(map(inputs.option, groups)))
        arguments = (gradients.lists, gradients.source, ask, settings, state.dicts)
        left_out = updater.load(*arguments)
        if not left_out:
            packs = False
        elif gradients.source == ops.Source.PARAMETERS:
            packs = _pack_gradients(left_out)
        else:
            packs = _pack_pairs(gradients, [e for e in left_out if self._is_matrix(e[0])])
        has_grown, state.has_grown = state.has_grown, False
        if fuse_state(inputs.optimizer, has_grown) or packs:
            left_out = updater.load(*arguments)
        for parameter, gradient, index in left_out:
            if self._is_matrix(parameter):
                raise NotImplementedError(
                    f"Muon cannot step '{spec_of(parameter).name}', which is a DistTensor, or has "
                    "a regularizer, a tensor for a learning rate, a sparse gradient, strided or "
                    "offloaded tensors, or an optimizer that overrides Paddle's update. Do without "
                    'that, or give its group "use_muon": False.'
                )
            if state.spans:
                raise NotImplementedError(
                    f"Parameter '{spec_of(parameter).name}' has a regularizer of your own, a "
                    "tensor for a learning rate, offloaded state or an optimizer that overrides "
                    "Paddle's update, which ZeRO cannot partition. Use sharding=1."
                )
            if gradient.is_selected_rows():
                fallbacks.require_steppable(inputs, state, groups[index], parameter)
        self.left_out = left_out
        return None

    def begin(
        self, inputs: StepInputs, clip_result: ClipResult | None, overflow: Tensor | bool | None
    ) -> UpdateLaunch:
        """Comes between the clip and `run`. The clip's result or `found_inf` may say to skip."""
        if self._state.has_pending_masters:
            self._state.commit()
        if self.left_out:
            skips = bool(clip_result.outcome.skip if clip_result is not None else overflow)
            clip_result, overflow, self.left_out = None, skips, [] if skips else self.left_out
        tensor, table = (
            (None, None) if clip_result is None else (clip_result.tensor, clip_result.table)
        )
        return UpdateLaunch(self.updater, (inputs.rate, tensor, overflow, table))

    def run(self, inputs: StepInputs, summed: dict[int, Tensor], loaded: UpdateLaunch) -> None:
        groups, left_out, self.left_out = self._groups, self.left_out, []
        self.updater.run(loaded.inputs)
        by_group = defaultdict(list)
        for parameter, gradient, index in left_out:
            by_group[index].append((parameter, summed.pop(id(parameter), gradient)))
        for index, pairs in by_group.items():
            if self._rule.kernel is not None:
                run_update_pass(inputs.optimizer, groups[index], pairs)
                continue
            for parameter, gradient in pairs:
                self._apply(inputs, inputs.option(groups[index]), parameter, gradient)

    def _is_matrix(self, parameter: Tensor) -> bool:
        return self._rule.matrix_number(parameter) >= 0

    def _load_each(
        self, inputs: StepInputs, groups: list[ParamGroup], gradients: Gradients
    ) -> None:
        found = {id(p): (p, g, at) for at, each in enumerate(gradients.pairs()) for p, g in each}
        for parameter, gradient, index in found.values():
            if gradient is None:
                continue
            spec = spec_of(parameter)
            is_sharded = spec.split and self._rule.granularity is Granularity.TENSOR
            if is_sharded or not inputs.fits_a_kernel(parameter) or not parameter.is_contiguous():
                raise NotImplementedError(
                    f"{type(self._rule).__name__} cannot step parameter '{spec.name}', which is "
                    "sharded, strided or has a regularizer of your own. Give it to another "
                    "optimizer."
                )
            self._state.create(parameter, groups[index])
            self.left_out.append((parameter, gradient, index))

    def _apply(
        self, inputs: StepInputs, option: Option, parameter: Tensor, gradient: Tensor
    ) -> None:
        fields, part = self._state.of(parameter), self._state.stepped_part(parameter)
        how = inputs.options_of(parameter, fields)
        if (master := fields.pop("master", None)) is not None and how.follows_weight:
            reset_overwritten_master(master, part)
        weight = widened(part) if master is None else master
        if gradient.is_selected_rows():
            gradient = rows_as_dense(gradient, parameter)
        gradient = cast(gradient, weight.dtype).reshape(weight.shape)
        if how.l1 or how.l2:
            gradient = gradient + how.l2 * weight + how.l1 * paddle.sign(weight)
        self._rule.apply(weight, gradient, fields, inputs.rate * how.rate_scale, option)
        if weight is not part:
            ops.copy_scale_add(weight, part)


def _in_their_groups(
    inputs: StepInputs, gradients: Gradients
) -> tuple[list[ParamGroup], Gradients]:
    """Wrappers hand over all groups as one list, which would lose their options."""
    groups = [*param_groups(inputs.optimizer), {}]
    group_of = {id(p): index for index, group in enumerate(groups[:-1]) for p in group["params"]}
    lists: list[list[Pair]] = [[] for _ in groups]
    for pair in gradients.lists[0]:
        lists[group_of.get(id(pair[0]), -1)].append(pair)
    return groups, Gradients(lists, ops.Source.PAIRS)


def _require_own_master(inputs: StepInputs, parameter: Tensor) -> None:
    if parameter.name in inputs.freed or inputs.option({})("use_fusion_storage"):
        raise NotImplementedError(
            f"Parameter '{spec_of(parameter).name}' needs a whole master weight, for "
            "use_fusion_storage or since fleet has freed its value. Turn that off, or leave out "
            "compact_state."
        )


def _pack_pairs(gradients: Gradients, left_out: list[tuple[Tensor, Tensor, int]]) -> bool:
    strided = {id(parameter) for parameter, gradient, _ in left_out if is_strided(gradient)}
    for pairs in gradients.lists if strided else ():
        pairs[:] = [(p, contiguous(g) if id(p) in strided else g) for p, g in pairs]
    return bool(strided)


def _pack_gradients(left_out: list[tuple[Tensor, Tensor, int]]) -> bool:
    """A weight that is used transposed gets a strided gradient. A copy is the short way."""
    strided = [
        (parameter, gradient)
        for parameter, gradient, _ in left_out
        if is_strided(gradient) and getattr(parameter, "main_grad", None) is None
    ]
    for parameter, gradient in strided:
        set_own_gradient(parameter, contiguous(gradient))
    return bool(strided)

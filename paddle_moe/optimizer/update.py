"""Applies a rule to the groups of one clip.

| Tensors                                                 | Way                             |
| dense and contiguous, on the weight's device            | one call to the rule's kernel   |
| DistTensors, strided, offloaded, the user's regularizer | Paddle's pass, then staged.py   |
| sparse gradients                                        | Paddle's pass, then sparse.py   |
| Muon's matrices                                         | matrices/, before that call     |
| any, if the rule has no kernel                          | the rule's `apply`, one by one  |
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
from paddle_moe.clip.gradients import Gradients, Pair
from paddle_moe.clip.verdict import Verdict
from paddle_moe.interop.state import let_weight_lead
from paddle_moe.layout.spec import spec_of
from paddle_moe.optimizer import sparse
from paddle_moe.optimizer.job import Job, Treatment
from paddle_moe.optimizer.rules.rule import Extent, Option
from paddle_moe.optimizer.state import State


class Loaded(NamedTuple):
    updater: ops.Updater
    # The rate, the verdict, a skip flag, and the table that has AdaGC's factors.
    inputs: tuple[float, Tensor | None, Tensor | bool | None, ops.GradientTable | None]


class Update:
    def __init__(self, state: State) -> None:
        self._state, self._rule = state, state.rule
        self.updater = ops.Updater(state.rule.kernel or ops.UpdateRule.SGD)
        self._signature: tuple[object, ...] = ()
        self._ratios: dict[int, tuple[Tensor, float]] = {}  # what lr_ratio has said, by id
        self._groups: list[ParamGroup] = []
        self._left_out: list[tuple[Tensor, Tensor, int]] = []  # with the index of its group

    @property
    def needs_scaled_gradients(self) -> bool:
        """Whether the clip must scale them, since only a kernel can take its factor."""
        return bool(self._left_out)

    def load(self, job: Job, groups: list[ParamGroup], gradients: Gradients) -> None:
        """Checks every tensor and makes what state is missing. It changes no weight."""
        state, updater, self._left_out = self._state, self.updater, []
        if job.pairs is not None and not groups[0] and param_groups(job.optimizer):
            groups, gradients = _in_their_groups(job, gradients)
        self._groups = groups

        def ask(parameter: Tensor, index: int) -> Treatment | None:
            if not job.fits_a_kernel(parameter):
                state.tensors(parameter)  # which refuses a cast that it cannot follow
                if state.compacts(parameter):
                    state.create(parameter, groups[index])  # and this a DistTensor
                return None
            _checks.has_storage(f"Parameter '{spec_of(parameter).name}'", parameter)
            if state.compacts(parameter):
                _require_own_master(job, parameter)
            state.create(parameter, groups[index])
            if job.option({})("lr_ratio") is not None:
                self._ratios[id(parameter)] = parameter, job.rate_ratio(parameter)
            how = job.treatment(parameter, state.of(parameter), state.spans.get(parameter.name))
            how = how._replace(matrix=self._rule.matrix_number(parameter))
            return None if how.matrix >= 0 and (how.l1 or how.l2) else how

        if self._rule.kernel is None:
            return self._load_each(job, groups, gradients)
        signature = (*job.signature, id(state.spans))
        if signature != self._signature or job.has_other_ratios(self._ratios.values()):
            self._ratios.clear()
            self._signature, self._spans = signature, state.spans  # kept, so that its id is too
            updater.forget()
        settings = self._rule.settings_of(list(map(job.option, groups)))
        arguments = (gradients.lists, gradients.source, ask, settings, state.dicts)
        left_out = updater.load(*arguments)
        if gradients.source == ops.Source.PARAMETERS:
            packs = _pack_gradients(left_out)
        else:
            packs = _pack_pairs(gradients, [e for e in left_out if self._is_matrix(e[0])])
        has_grown, state.has_grown = state.has_grown, False
        if fuse_state(job.optimizer, has_grown) or packs:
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
                    "Paddle's update, which ZeRO cannot slice. Use sharding=1."
                )
            if gradient.is_selected_rows():
                sparse.require_steppable(job, state, groups[index], parameter)
        self._left_out = left_out
        return None

    def begin(self, job: Job, verdict: Verdict | None, overflow: Tensor | bool | None) -> Loaded:
        """Comes between the verdict and `run`. That, or a scaler's flag, may say to skip."""
        if self._state.is_unsettled:
            self._state.settle()
        if self._left_out:
            skips = bool(verdict.outcome.skip if verdict is not None else overflow)
            verdict, overflow, self._left_out = None, skips, [] if skips else self._left_out
        tensor, table = (None, None) if verdict is None else (verdict.tensor, verdict.table)
        return Loaded(self.updater, (job.rate, tensor, overflow, table))

    def run(self, job: Job, summed: dict[int, Tensor], loaded: Loaded) -> None:
        groups, left_out, self._left_out = self._groups, self._left_out, []
        self.updater.run(loaded.inputs)
        by_group = defaultdict(list)
        for parameter, gradient, index in left_out:
            by_group[index].append((parameter, summed.pop(id(parameter), gradient)))
        for index, pairs in by_group.items():
            if self._rule.kernel is not None:
                run_update_pass(job.optimizer, groups[index], pairs)
                continue
            for parameter, gradient in pairs:
                self._apply(job, job.option(groups[index]), parameter, gradient)

    def _is_matrix(self, parameter: Tensor) -> bool:
        return self._rule.matrix_number(parameter) >= 0

    def _load_each(self, job: Job, groups: list[ParamGroup], gradients: Gradients) -> None:
        found = {id(p): (p, g, at) for at, each in enumerate(gradients.pairs()) for p, g in each}
        for parameter, gradient, index in found.values():
            if gradient is None:
                continue
            spec = spec_of(parameter)
            is_cut = spec.split and self._rule.smallest_piece is Extent.TENSOR
            if is_cut or not job.fits_a_kernel(parameter) or not parameter.is_contiguous():
                raise NotImplementedError(
                    f"{type(self._rule).__name__} cannot step parameter '{spec.name}', which is "
                    "cut, strided or has a regularizer of your own. Give it to another optimizer."
                )
            self._state.create(parameter, groups[index])
            self._left_out.append((parameter, gradient, index))

    def _apply(self, job: Job, option: Option, parameter: Tensor, gradient: Tensor) -> None:
        fields, part = self._state.of(parameter), self._state.stepped_part(parameter)
        how = job.treatment(parameter, fields)
        if (master := fields.pop("master", None)) is not None and how.weight_leads:
            let_weight_lead(master, part)
        weight = widened(part) if master is None else master
        if gradient.is_selected_rows():
            gradient = rows_as_dense(gradient, parameter)
        gradient = cast(gradient, weight.dtype).reshape(weight.shape)
        if how.l1 or how.l2:
            gradient = gradient + how.l2 * weight + how.l1 * paddle.sign(weight)
        self._rule.apply(weight, gradient, fields, job.rate * how.rate_scale, option)
        if weight is not part:
            ops.transfer(weight, part)


def _in_their_groups(job: Job, gradients: Gradients) -> tuple[list[ParamGroup], Gradients]:
    """Wrappers hand over all groups as one list, which would lose their options."""
    groups = [*param_groups(job.optimizer), {}]
    homes = {id(p): index for index, group in enumerate(groups[:-1]) for p in group["params"]}
    lists: list[list[Pair]] = [[] for _ in groups]
    for pair in gradients.lists[0]:
        lists[homes.get(id(pair[0]), -1)].append(pair)
    return groups, Gradients(lists, ops.Source.PAIRS)


def _require_own_master(job: Job, parameter: Tensor) -> None:
    if parameter.name in job.emptied or job.option({})("use_fusion_storage"):
        raise NotImplementedError(
            f"Parameter '{spec_of(parameter).name}' needs a whole master, for use_fusion_storage "
            "or since fleet has freed its value. Turn that off, or leave out compact_state."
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

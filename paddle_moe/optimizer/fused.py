"""Where the three optimizers hook into Paddle's, and where the way through a step is picked.

| Tensors                                                 | Way           |
| dense and contiguous, on the weight's device            | in_place.py   |
| DistTensors, strided, offloaded, the user's regularizer | staged.py     |
| sparse gradients                                        | method.py     |
| values of a static program                              | static.py |
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import paddle
from paddle import Tensor

from paddle_moe import _paddle, ops
from paddle_moe._paddle import ClipCall, ParamGroup
from paddle_moe.clip import ClipGradByGlobalNorm, attachment, loss_scaling
from paddle_moe.clip.global_norm import gives_verdicts, rehearse
from paddle_moe.clip.measure import Gradients
from paddle_moe.clip.static import TakesSkipFlag
from paddle_moe.interop import declared, paddles_reducers
from paddle_moe.layout.names import name_of
from paddle_moe.optimizer import arguments, copying, saved_state, state, static
from paddle_moe.optimizer.in_place import InPlaceUpdate, LeftOut
from paddle_moe.optimizer.method import Method
from paddle_moe.optimizer.staged import StagedUpdate
from paddle_moe.reduce import reductions

# A mixin, which comes before a Paddle optimizer in the bases.
_Base: Any = paddle.optimizer.Optimizer if TYPE_CHECKING else object


@dataclass
class Supervision:
    """By a DistributedOptimizer."""

    wrapper: Callable[[], Any]  # a weak reference
    slices: Any
    # These are set during its step.
    guard: ClipGradByGlobalNorm | None = None  # skips non-finite steps where no clip of ours does
    gradients_of: Callable[[list[list[Any]]], Gradients] | None = None  # under ZeRO


class Fused(TakesSkipFlag, _Base):
    follows_weights = True  # see parallel/declared.py
    shows_main_grad_to_scalers = True
    _method_class: type[Method]
    _supervision: Supervision | None = None
    emptied: frozenset[str] = frozenset()  # the parameters for which only the master has a value

    def _construct(self, positional: tuple[Any, ...], options: dict[str, Any]) -> None:
        bound = inspect.signature(super().__init__).bind(*positional, **options)
        given = arguments.DEFAULTS | bound.arguments
        unknown = arguments.unknown_defaults(super().__init__)
        arguments.require_known(self._stock_name(), unknown, given)
        lr_ratio = given.pop("lr_ratio", None)  # which Paddle refuses on the CPU
        if lr_ratio is not None and not callable(lr_ratio):
            raise TypeError(f"lr_ratio must be a function, not {type(lr_ratio).__name__}.")
        _paddle.construct(self, super().__init__, given)
        if lr_ratio is not None:
            _paddle.set_option(self, "lr_ratio", lr_ratio)
        self._start_fusing()

    def _start_fusing(self) -> None:
        _paddle.set_option(self, "use_multi_tensor", False)
        self.clear_gradients = self.clear_grad
        self._method = self._method_class()
        self._unknown = arguments.unknown_defaults(super().__init__)
        self._pending = saved_state.Pending()
        self._in_place = InPlaceUpdate(self, self._method)
        self._staged = StagedUpdate(self, self._method)
        paddles_reducers.keep_gradients_in_reach(p for p, _ in _paddle.stepped_parameters(self))
        self._attach_clips()

    @property
    def _param_groups(self) -> Any:
        """A GradScaler unscales the gradients that it finds here, and overlooks `main_grad`."""
        own = vars(self).get("_param_groups")
        if not own or _paddle.client_of_plain_scaler("_unscale") is None:
            return own
        stepped = [parameter for parameter, _ in _paddle.stepped_parameters(self)]
        if all(getattr(each, "main_grad", None) is None for each in stepped):
            return own
        return [{"params": [_paddle.GradientHolder(_paddle.gradient_of(p)) for p in stepped]}]

    @_param_groups.setter
    def _param_groups(self, groups: Any) -> None:
        self.__dict__["_param_groups"] = groups

    def _stock_name(self) -> str:
        return getattr(_paddle.stock_class(self), "__name__", "")

    def __getstate__(self) -> dict[str, Any]:
        own = ("_in_place", "_staged", "_supervision", "_pending", "_unknown")
        return _paddle.without_caches({k: v for k, v in vars(self).items() if k not in own})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fused":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copying.follow_new_names(self, twin)
        return twin

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._start_fusing()

    @_paddle.without_auto_cast()
    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes state that was saved without masters. They then start from the weights."""
        super().set_state_dict(saved_state.fitted(self, state_dict))
        self._in_place.forget()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.set_state_dict(state_dict)

    @paddle.no_grad()
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears `main_grad` too, since `step` reads it."""
        for parameter, _ in _paddle.stepped_parameters(self):
            if parameter.stop_gradient:
                continue
            parameter.clear_gradient(set_to_zero)
            if (main_grad := vars(parameter).get("main_grad")) is None:
                continue
            if set_to_zero and not main_grad.is_selected_rows():
                main_grad.zero_()
            else:
                parameter.main_grad = None

    @paddle.no_grad()
    @_paddle.without_auto_cast()
    def step(self) -> None:
        """Clips and updates every parameter that has a gradient, or a `main_grad`."""
        guard = self._guard()
        if not self._can_fuse():
            return super().step()
        loss_scaling.restore(self)
        # Groups without a clip come last, so that they follow the ranks' joint overflow flag.
        for clip, groups in sorted(self._attach_clips().items(), key=lambda item: item[0] is None):
            gradients = self._gradients_of(groups)
            if clip is None or gives_verdicts(clip):
                self._update(groups, gradients, guard if clip is None else clip)
            else:
                are_pairs = gradients.source == ops.Source.PAIRS
                lists = (
                    gradients.lists if are_pairs else map(_paddle.gradient_pairs, gradients.lists)
                )
                given = zip(groups, lists, strict=True)
                clipped = [
                    self._call_clip(group, pairs, in_our_step=True) for group, pairs in given
                ]
                second = None if isinstance(clip, ClipGradByGlobalNorm) else guard
                self._update(groups, Gradients(clipped, ops.Source.PAIRS), second)
        return None

    def backward(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        *more: Any,
        **others: Any,
    ) -> Any:
        """The pairs that `minimize` steps, which Paddle's would make without `main_grad`."""
        listed = parameters or [each for each, _ in _paddle.stepped_parameters(self)]
        if all(getattr(each, "main_grad", None) is None for each in listed):
            return super().backward(loss, startup_program, parameters, *more, **others)
        return list(_paddle.gradient_pairs(listed))

    def _rehearse(self) -> None:
        """Raises what a step would refuse, and does not communicate."""
        for clip, groups in self._attach_clips().items():
            gradients = self._gradients_of(groups)
            left_out = self._in_place.load(self, groups, gradients)
            if left_out and gradients.source == ops.Source.PAIRS:
                raise NotImplementedError(
                    f"Parameter '{name_of(left_out[0][0])}' has a regularizer of your own, a "
                    "tensor for a learning rate, or offloaded state, which ZeRO cannot slice. "
                    "Use sharding=1."
                )
            if isinstance(clip, ClipGradByGlobalNorm):
                rehearse(clip, gradients)

    def _has_sound_settings(self) -> bool:
        try:
            for group in _paddle.param_groups(self) or [{}]:
                self._method.settings(self, group)
        except (TypeError, ValueError):
            return False
        return True

    def _guard(self) -> ClipGradByGlobalNorm | None:
        given = self._supervision
        is_bypassed = given is not None and given.guard is None and given.wrapper() is not None
        if is_bypassed or (
            getattr(self, "state_spans", None) and (given is None or given.guard is None)
        ):
            raise RuntimeError(
                "This optimizer is inside a DistributedOptimizer, which reduces its gradients and "
                "slices its state. Step that one."
            )
        return None if given is None else given.guard

    def _gradients_of(self, groups: list[ParamGroup]) -> Gradients:
        lists = [_paddle.parameters_of(self, group) for group in groups]
        if self._supervision is None or self._supervision.gradients_of is None:
            return Gradients(lists, ops.Source.PARAMETERS)
        return self._supervision.gradients_of(lists)

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        """`minimize` and fleet's wrappers come in here, with one group at a time."""
        self._guard()
        if not self._can_fuse():
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        group = params_grads if isinstance(params_grads, dict) else {}
        pairs = list(group["params"] if group else params_grads)
        arguments.require_known(self._stock_name(), self._unknown, group)
        clip = _paddle.option(self, group, "grad_clip")
        self.emptied = _paddle.emptied_parameters()
        with paddle.no_grad(), _paddle.without_auto_cast():
            if clip is not None and (group or not gives_verdicts(clip)):
                pairs, clip = self._call_clip(group, pairs, in_our_step=False), None
            self._update([group], Gradients([pairs], ops.Source.PAIRS), clip)
        return []

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        """Paddle's pass comes in here, with one tensor at a time."""
        group, parameter, gradient = state.unpack(param_and_grad)
        if not paddle.in_dynamic_mode():
            if not static.fits(self, parameter, gradient, group):
                static.check_stock_op(self, parameter)
                return super()._append_optimize_op(block, param_and_grad)
            static.append_update(self, self._method, parameter, gradient, group)
        elif not gradient.is_selected_rows():
            self._staged.add(self, parameter, gradient, group)
        elif self._method.takes_sparse(self, group):
            declared.let_weight_lead(self, parameter)
            self._method.update_sparse(self, block, param_and_grad)
        else:
            self._staged.add(self, parameter, _paddle.rows_as_dense(gradient, parameter), group)
        return None

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        self._staged.flush(self)
        super()._finish_update(block, parameters_and_grads)

    def _add_accumulator(self, name: str, param: Tensor, dtype: Any = None, **options: Any) -> Any:
        dtype = self._method.dtype_of_state(name, dtype)
        make = partial(super()._add_accumulator, name, param, dtype, **options)
        own = _paddle.accumulator_name(self, name, param) if paddle.in_dynamic_mode() else None
        return make() if own is None else self._pending.fill(self, own, make)

    def _can_fuse(self) -> bool:
        return paddle.in_dynamic_mode() and not _paddle.optimizer_has_detour()

    def _attach_clips(self) -> dict[Any, list[ParamGroup]]:
        """Returns the groups of each clip."""
        groups, by_clip = _paddle.param_groups(self), defaultdict(list)
        for group in groups or [{}]:
            if self._unknown:
                arguments.require_known(self._stock_name(), self._unknown, group)
            by_clip[attachment.behind(_paddle.option(self, group, "grad_clip"))].append(group)
        for clip in by_clip:
            if isinstance(clip, ClipGradByGlobalNorm):
                attachment.attach(clip, groups)
        return by_clip

    def _call_clip(self, group: ParamGroup, pairs: list[Any], in_our_step: bool) -> list[Any]:
        """As Paddle would."""
        clip, is_whole = (
            _paddle.option(self, group, "grad_clip"),
            in_our_step or _paddle.in_whole_step(),
        )
        with _paddle.announcing(ClipCall(self, clip if group else None, is_whole, in_our_step)):
            return list(clip(pairs))

    def _update(
        self, groups: list[ParamGroup], gradients: Gradients, clip: ClipGradByGlobalNorm | None
    ) -> None:
        if clip is None:
            left_out = self._in_place.load(self, groups, gradients)
            reductions.note_step(gradients.parameters)
            self._in_place.run(float(self.get_lr()), None, loss_scaling.overflow(self))
            return self._update_by_paddles_pass(groups, left_out, {})

        left_out, refusal = [], None
        try:
            left_out = self._in_place.load(self, groups, gradients)
        except Exception as error:
            refusal = error
        gradients.call = ClipCall(self, clip if groups[0] else None, in_whole_step=True)
        # Paddle's pass cannot take the factor, so if it is needed, the clip scales as usual.
        verdict = clip.verdict_for(gradients, scale=bool(left_out), refusal=refusal)
        loss_scaling.join(self, verdict, clip)
        if not left_out:
            self._in_place.run(float(self.get_lr()), verdict, None)
        elif not verdict.outcome.skip:
            self._in_place.run(float(self.get_lr()), None, None)
            self._update_by_paddles_pass(groups, left_out, gradients.summed)
        return None

    def _update_by_paddles_pass(
        self, groups: list[ParamGroup], left_out: LeftOut, summed: dict[int, Tensor]
    ) -> None:
        by_group = defaultdict(list)
        for parameter, gradient, index in left_out:
            by_group[index].append((parameter, summed.pop(id(parameter), gradient)))
        for index, pairs in by_group.items():
            _paddle.run_update_pass(self, groups[index], pairs)

"""Gives our fused step the interface of a Paddle optimizer, in the base class FusedOptimizer."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.callers import find_callers
from paddle_moe._paddle.declarations import stock_class
from paddle_moe._paddle.optimizers import (
    Optimizer,
    ParamGroup,
    ShowsTables,
    construct,
    leave_pending_state,
    optimizer_has_detour,
    overridden_hooks,
    param_groups,
    pending_state,
    scheduler_of,
    set_option,
    stepped_parameters,
    take_pending_state,
    take_tables,
    without_caches,
)
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import (
    GradientHolder,
    dtype_name,
    gradient_of,
    gradient_pairs,
    rows_as_dense,
)
from paddle_moe.clip.context import StepContext
from paddle_moe.interop import group_clips, notices, paddle_optimizers, paddle_reducers
from paddle_moe.interop.context import optimizer_context, watch_paddle
from paddle_moe.layout.names import remembered
from paddle_moe.optimizer import copying, fallbacks, state_dicts
from paddle_moe.optimizer.fallbacks import StagedUpdate
from paddle_moe.optimizer.grad_sync import GradSync
from paddle_moe.optimizer.state import State
from paddle_moe.optimizer.step import OptimizerStep
from paddle_moe.optimizer.step_inputs import StepInputs
from paddle_moe.optimizer.update_rules import Granularity, Option, Rule

# A subclass may override these, and all of its tensors then go through Paddle's pass.
_CALLED_HOOKS = {
    *("_append_optimize_op", "_create_accumulators", "_finish_update"),
    *("_create_optimization_pass", "_create_regularization_of_grad", "append_regularization_ops"),
}


class FusedOptimizer(ShowsTables):
    """Steps by an update Rule, with the arguments of the Paddle class that follows it as a base."""

    rule_state: State
    takes_compact_state = has_stepped = False
    drops_gradients = False  # whether the latest `clear_grad` left None, and not zeros
    wrapper: Callable[[], object] | None = None  # a weak reference to its DistributedOptimizer
    _handed_over: tuple[StepContext, GradSync] | None = None  # during a step of that

    def make_rule(self, option: Option) -> Rule:
        raise NotImplementedError(f"{type(self).__name__} must give its rule in make_rule.")

    def __init__(self, *positional: Any, **options: Any) -> None:
        paddle_init = super().__init__
        wants_masters = options.pop("multi_precision", True)
        is_compact = self.takes_compact_state and options.pop("compact_state", False)
        is_compact = _checks.flag("compact_state", is_compact)
        given = dict(inspect.signature(paddle_init).bind(*positional, **options).arguments)
        if "multi_precision" in inspect.signature(paddle_init).parameters:
            wants_masters = given.setdefault("multi_precision", wants_masters)
        require_known(self, given)
        given["parameters"] = without_names(given.get("parameters"))
        lr_ratio = given.pop("lr_ratio", None)  # for which Paddle raises on the CPU
        if lr_ratio is not None and not callable(lr_ratio):
            raise TypeError(f"lr_ratio must be a function, not {type(lr_ratio).__name__}.")
        construct(self, paddle_init, given)
        if lr_ratio is not None:
            set_option(self, "lr_ratio", lr_ratio)
        self.take_over(is_compact)
        self.rule_state.tables.wants_masters = wants_masters

    def take_over(self, is_compact: bool = False) -> None:
        """Adopts the state that Paddle's class has made, and sets up the fused step."""
        tables, pending = take_tables(self), take_pending_state(self)
        set_option(self, "use_multi_tensor", False)
        set_option(self, "compact_state", is_compact)
        self.rule_state = State(self.make_rule(StepInputs(self).option({})), tables)
        self._start()
        self.inputs()  # which raises for what no step could take
        if pending and not any(tables.accumulators.values()):
            loading = self._load(pending | {"master_weights": dict(tables.masters)})
            tables.masters.clear()
            loading.apply()

    def _start(self) -> None:
        """Makes the members that a copy or a pickle of the optimizer does not take along."""
        self.clear_gradients = self.clear_grad
        self._step = OptimizerStep(self.rule_state, self, paddle_optimizers.require_whole_norms)
        self._staged = StagedUpdate(self.rule_state)
        notices.introduce(self)
        watch_paddle()
        paddle_optimizers.initial_rates(self)
        paddle_reducers.keep_gradients_in_reach(p for p, _ in stepped_parameters(self))
        group_clips.attach_all(param_groups(self))

    def __getstate__(self) -> dict[str, Any]:
        own = ("_step", "_staged", "wrapper", "_handed_over", "clear_gradients")
        return without_caches({k: v for k, v in vars(self).items() if k not in own})

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        self._start()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedOptimizer":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        copying.follow_new_names(StepInputs(self), StepInputs(twin), twin.rule_state)
        return twin

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's and its scheduler's state, in Paddle's format."""
        notices.deliver(self)
        scheduler = scheduler_of(self)
        own = state_dicts.to_state_dict(self.rule_state) | pending_state(self)
        return own | ({} if scheduler is None else {"LR_Scheduler": scheduler.state_dict()})

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a `state_dict`. SGD, Adam and AdamW also take that of Paddle's class.

        If the state has no master weights, those start from the weights.
        """
        notices.deliver(self)
        loading, scheduler = self._load(state_dict), scheduler_of(self)
        if scheduler is not None and state_dict.get("LR_Scheduler"):
            scheduler.set_state_dict(state_dict["LR_Scheduler"])
        elif scheduler is not None and not isinstance(scheduler, paddle.optimizer.lr.LambdaDecay):
            raise ValueError("The state_dict has no LR_Scheduler. Make the optimizer with none.")
        loading.apply()
        if self._hooks_into_paddles_pass():  # it may be about to add accumulators of its own
            leave_pending_state(self, loading.others)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_state_dict(state_dict)

    def _load(self, saved: Mapping[str, Any]) -> state_dicts.Loading:
        parameters = [each for each, _ in stepped_parameters(self)]
        return state_dicts.Loading(self.rule_state, parameters, saved)

    @paddle.no_grad()
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears each parameter's `grad` and `main_grad`.

        Args:
            set_to_zero: Whether to leave zeros. Otherwise the gradients are dropped.
        """
        self.drops_gradients = not set_to_zero
        for parameter, _ in stepped_parameters(self):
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
    @without_auto_cast()
    def step(self) -> None:
        """Clips and updates every parameter that has a gradient, or a `main_grad`."""
        if not self._begin():
            return super().step()
        context, sync = self._handed_over or (optimizer_context(self, True), None)
        return self._step.run(self.inputs(), context, sync)

    def step_inside(self, inputs: StepInputs, context: StepContext, sync: GradSync) -> None:
        """Takes the step of the DistributedOptimizer around this one."""
        if getattr(self.step, "__func__", None) is FusedOptimizer.step and self._takes_fused_path():
            return self._step.run(inputs, context, sync)
        sync.reduce(None)  # since what stands in front of `step` may read the gradients first
        self._handed_over = context, sync
        try:
            return self.step()
        finally:
            self._handed_over = None

    def inputs(
        self,
        group: ParamGroup | None = None,
        pairs: Any = None,
        freed: frozenset[str] = frozenset(),
    ) -> StepInputs:
        """Returns the groups and settings for the next step, or raises for unsupported ones."""
        for each in param_groups(self):
            require_known(self, each)
        return StepInputs(self, group, pairs, freed, self._hooks_into_paddles_pass())

    def backward(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        *more: Any,
        **others: Any,
    ) -> Any:
        """The pairs that `minimize` steps, which Paddle's would make without `main_grad`."""
        listed = parameters or [each for each, _ in stepped_parameters(self)]
        if all(getattr(each, "main_grad", None) is None for each in listed):
            return super().backward(loss, startup_program, parameters, *more, **others)
        return list(gradient_pairs(listed))

    def _begin(self) -> bool:
        """Raises if it must not step now. Returns False where only Paddle's own way will do."""
        is_wrapped = self.wrapper is not None and self.wrapper() is not None
        if self._handed_over is None and (is_wrapped or self.rule_state.spans):
            raise RuntimeError(
                "This optimizer is inside a DistributedOptimizer, which reduces its gradients and "
                "partitions its state. Step that one."
            )
        if paddle.in_dynamic_mode():
            notices.deliver(self)
        return self._takes_fused_path()

    def _takes_fused_path(self) -> bool:
        self.has_stepped = True
        return paddle.in_dynamic_mode() and not optimizer_has_detour()

    @classmethod
    @cache
    def _hooks_into_paddles_pass(cls) -> bool:
        """Raises for an override that no way through a step would call."""
        overridden = overridden_hooks(cls, below=FusedOptimizer)
        if ignored := sorted(overridden - _CALLED_HOOKS):
            raise NotImplementedError(
                f"{cls.__name__} overrides {ignored[0]}, which paddle_moe's fused step would not "
                "call. Override step or _append_optimize_op, or subclass Paddle's optimizer."
            )
        return bool(overridden)

    # The rest are Paddle's hooks.

    @property
    def _param_groups(self) -> Any:
        """A GradScaler unscales the gradients that it finds here, and overlooks `main_grad`."""
        own = vars(self).get("_param_groups")
        if not own or find_callers().scaler_unscales is None:
            return own
        stepped = [parameter for parameter, _ in stepped_parameters(self)]
        if all(getattr(each, "main_grad", None) is None for each in stepped):
            return own
        return [{"params": [GradientHolder(gradient_of(p)) for p in stepped]}]

    @_param_groups.setter
    def _param_groups(self, groups: Any) -> None:
        self.__dict__["_param_groups"] = groups

    def _add_param_group(self, param_group: ParamGroup) -> None:
        param_group |= _group_without_names(param_group)  # in place, as Paddle keeps this dict
        super()._add_param_group(param_group)

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        """Steps one group, for `minimize` and fleet's wrappers."""
        if not self._begin():
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        group = params_grads if isinstance(params_grads, dict) else {}
        pairs = list(group["params"] if group else params_grads)
        context, sync = self._handed_over or (optimizer_context(self, False), None)
        context = context._replace(main_grad_first=False)
        inputs = self.inputs(group, pairs, context.callers.fleet.freed_names())
        with paddle.no_grad(), without_auto_cast():
            self._step.run(inputs, context, sync)
        return []

    def apply_gradients(self, params_grads: Any) -> Any:
        """Paddle's goes tensor by tensor, which cannot join the pieces of a matrix."""
        if self.rule_state.rule.granularity is Granularity.MATRIX:
            return self._apply_optimize(None, None, params_grads)
        return super().apply_gradients(params_grads)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        if not paddle.in_dynamic_mode():
            if self.rule_state.rule.has_compact_masters:
                raise NotImplementedError(
                    "compact_state works in eager mode only. Use use_lowprecision_moment=True."
                )
            return super()._create_accumulators(block, parameters)
        group: ParamGroup = parameters if isinstance(parameters, dict) else {}
        for each in group["params"] if group else parameters:
            self.rule_state.create(each, group)
        return None

    def _add_accumulator(self, name: str, param: Tensor, dtype: Any = None, **options: Any) -> Any:
        """Makes state in a static program, in the types that eager mode has."""
        field = next((each for each in self.rule_state.rule.fields if each.name == name), None)
        if field is not None and dtype_name(param) != "float64":
            dtype = paddle.bfloat16 if field.is_dithered and param.ndim else paddle.float32
        return super()._add_accumulator(name, param, dtype, **options)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        """Steps one tensor, for Paddle's pass."""
        group = param_and_grad if isinstance(param_and_grad, dict) else {}
        parameter, gradient = group["params"] if group else param_and_grad
        # One group will do, and all of them would cost a pass over the groups for each tensor.
        inputs = StepInputs(self, group, by_paddles_pass=self._hooks_into_paddles_pass())
        state = self.rule_state
        if not paddle.in_dynamic_mode():
            if not fallbacks.append_update(inputs, state, group, parameter, gradient):
                return super()._append_optimize_op(block, param_and_grad)
        elif state.rule.kernel is None or state.rule.matrix_number(parameter) >= 0:
            raise NotImplementedError(f"{type(self).__name__} has no kernel for Paddle's pass.")
        elif not gradient.is_selected_rows():
            self._staged.add(inputs, parameter, gradient, group)
        elif fallbacks.stays_sparse(inputs, state, group):
            fallbacks.update(inputs, state, group, parameter, block, param_and_grad)
        else:
            self._staged.add(inputs, parameter, rows_as_dense(gradient, parameter), group)
        return None

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        if paddle.in_dynamic_mode():
            self._staged.flush(StepInputs(self))
        super()._finish_update(block, parameters_and_grads)


def without_names(parameters: Any) -> Any:
    """Parameters or groups of them, as Paddle takes them. Their names are kept for messages."""
    if isinstance(parameters, Tensor | Mapping) or not isinstance(parameters, Iterable):
        return parameters  # for Paddle to validate
    items = remembered(list(parameters))
    return [_group_without_names(each) if isinstance(each, dict) else each for each in items]


def _group_without_names(group: ParamGroup) -> ParamGroup:
    own = group.get("params")
    if isinstance(own, paddle.nn.Layer):  # whose names would lack their beginning
        raise TypeError("A group's params must be parameters, with or without the model's names.")
    return group if own is None or isinstance(own, set) else group | {"params": without_names(own)}


_APPLIED = {
    *("self", "learning_rate", "parameters", "weight_decay", "grad_clip", "name"),
    *("beta1", "beta2", "epsilon", "amsgrad", "lazy_mode", "lr_ratio", "apply_decay_param_fun"),
    *("multi_precision", "use_multi_tensor", "use_lowprecision_moment"),
}
_unknown: dict[Callable[..., None], dict[str, Any]] = {}


def signature_of(paddle_init: Callable[..., None]) -> inspect.Signature:
    """Returns Paddle's signature with `multi_precision=True`, or bf16 weights would barely move."""
    signature = inspect.signature(paddle_init)
    own = dict(signature.parameters)
    own["multi_precision"] = own["multi_precision"].replace(default=True)
    if "beta2" in own:
        own["compact_state"] = inspect.Parameter(
            "compact_state", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool
        )
    return signature.replace(parameters=list(own.values()))


def unknown_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """The defaults of those arguments of its Paddle class that our update knows nothing of."""
    if (init := stock_class(optimizer).__init__) not in _unknown:  # type: ignore[misc]
        listed = inspect.signature(init).parameters
        _unknown[init] = {n: each.default for n, each in listed.items() if n not in _APPLIED}
    return _unknown[init]


def first_unknown(optimizer: Optimizer, given: Mapping[str, Any]) -> str | None:
    """The name of one of those that is given another value."""
    defaults = unknown_defaults(optimizer).items()
    return next((name for name, each in defaults if given.get(name, each) != each), None)


def require_known(optimizer: Optimizer, given: Mapping[str, Any]) -> None:
    if "compact_state" in given:
        raise ValueError("compact_state is for a whole optimizer. Take it out of the group.")
    if name := first_unknown(optimizer, given):
        kind = getattr(stock_class(optimizer), "__name__", "")
        raise NotImplementedError(
            f"This Paddle's {kind} takes '{name}', which paddle_moe's fused update does not apply. "
            f"Leave it out, or use paddle.optimizer.{kind} with paddle_moe's clip."
        )

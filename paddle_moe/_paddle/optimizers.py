"""Reads and sets the parameter groups, options, flags and state of Paddle's optimizers."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import paddle
from paddle.nn.clip import ClipGradBase as ClipGradBase
from paddle.optimizer import Optimizer as Optimizer

from paddle_moe._paddle.declarations import members
from paddle_moe._paddle.tensors import HALF_TYPES, cast

ParamGroup = dict[str, Any]  # empty, where it stands for an optimizer without groups
_CREATED = ("_already_create_accumulator", "_already_create_accumulater")  # the second in 2.6
_FSDP_REGISTRIES = (
    "paddle.distributed.fsdp._fsdp_context",  # after Paddle 3.3
    "paddle.distributed.auto_parallel.fully_shard_fusion",
)
# What GradScaler and users' training loops take from whatever optimizer they are given.
READ_THROUGH_WRAPPERS = ("_learning_rate", "_grad_clip", "_parameter_list", "_auxiliary_vars")


@dataclass
class StateTables:
    """Holds an optimizer's state in the dicts where Paddle, fleet and trainers look for it.

    Master weights lie under their parameter's name, and accumulators under that or the master's.
    """

    masters: dict[str, paddle.Tensor] = field(default_factory=dict)
    accumulators: dict[str, dict[str, paddle.Tensor]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    names: list[str] = field(default_factory=list)  # of the accumulators, in the order of making
    wants_masters: bool = False
    prefix: str = ""  # of the accumulators' keys
    lacks_bfloat16_masters: bool = False  # as they are kept elsewhere, in another form

    def dicts(self) -> list[dict[str, paddle.Tensor]]:
        return [self.masters, *self.accumulators.values()]

    def uses_master(self, parameter: paddle.Tensor) -> bool:
        is_elsewhere = self.lacks_bfloat16_masters and parameter.dtype == paddle.bfloat16
        return self.wants_masters and parameter.dtype in HALF_TYPES and not is_elsewhere

    def entries(self, parameter: paddle.Tensor) -> dict[str, tuple[dict[str, paddle.Tensor], str]]:
        """The dict and the key of a parameter's "master", and of each of its accumulators."""
        found, key = {}, parameter.name
        if (master := self.masters.get(key)) is not None and (
            self.uses_master(parameter)  # or it did, before it was cast
            or any(master.name in held for held in self.accumulators.values())
        ):
            found["master"], key = (self.masters, key), master.name
        for name, held in self.accumulators.items():
            if key in held:
                found[name.removeprefix(self.prefix)] = held, key
        return found

    def undoer(self, *others: Any) -> Callable[[], None]:
        """A function that puts back which tensors there are, and the names for new ones."""
        containers = [self.accumulators, *self.dicts(), paddle.base.unique_name.generator.ids]
        contents = [(each, each.copy()) for each in (*containers, *others)]

        def undo() -> None:
            for container, content in contents:
                container.clear()
                container.update(content)

        return undo


_TABLES = {
    "_master_weights": "masters",
    "_accumulators": "accumulators",
    "_opti_name_list": "names",
    "_multi_precision": "wants_masters",
}


def tables_of(optimizer: Optimizer) -> StateTables:
    own = {new: getattr(optimizer, old) for old, new in _TABLES.items() if hasattr(optimizer, old)}
    return StateTables(**own, prefix="" if optimizer._name is None else f"{optimizer._name}_")


def take_tables(optimizer: Optimizer) -> StateTables:
    """Takes over an optimizer's state. Its attributes then lead to the result, and can be set."""
    own = {new: vars(optimizer).pop(old) for old, new in _TABLES.items() if old in vars(optimizer)}
    tables = vars(optimizer).setdefault("_tables", StateTables())
    vars(tables).update(own, prefix=tables_of(optimizer).prefix)
    return tables


class ShowsTables(paddle.optimizer.Optimizer):
    """The base of our fused optimizers, which show their `StateTables` under Paddle's names."""


def _forwarding(name: str) -> property:
    def tables(optimizer: Optimizer) -> StateTables:
        return vars(optimizer).get("_tables") or vars(optimizer).setdefault(
            "_tables", StateTables()
        )

    return property(
        lambda o: getattr(tables(o), name), lambda o, new: setattr(tables(o), name, new)
    )


for _old, _new in _TABLES.items():
    setattr(ShowsTables, _old, _forwarding(_new))


def innermost(optimizer: Optimizer) -> Any:
    """The optimizer inside fleet's and auto-parallel's wrappers."""
    while "_inner_opt" in getattr(optimizer, "__dict__", ()):
        optimizer = optimizer._inner_opt
    return optimizer


def optimizers_inside(outer: Any) -> list[Any]:
    """The optimizer and all that it wraps, whoever wrote the wrappers, innermost first."""
    seen = {id(outer)}
    found: list[Any] = []

    def visit(each: Any) -> None:
        before = len(found)
        for _, member in members(each):
            if id(member) not in seen and _is_or_wraps_optimizer(member):
                seen.add(id(member))
                visit(member)
        if len(found) > before or isinstance(each, paddle.optimizer.Optimizer):
            found.append(each)

    visit(outer)
    return found or [outer]


def _is_or_wraps_optimizer(thing: Any) -> bool:
    if isinstance(thing, paddle.optimizer.Optimizer):
        return True
    is_scheduler = isinstance(thing, paddle.optimizer.lr.LRScheduler)
    return hasattr(type(thing), "step") and hasattr(thing, "clear_grad") and not is_scheduler


def has_accumulators(optimizer: Optimizer) -> bool:
    """Whether it may have some of its own, and does not just pass on another's."""
    is_wrapper = type(optimizer).__module__.startswith("paddle.distributed.")
    return not {"_accumulators", "_tables"}.isdisjoint(vars(optimizer)) and not is_wrapper


def is_known_wrapper(optimizer: Optimizer) -> bool:
    return "_inner_opt" in vars(optimizer) or type(optimizer).__module__.startswith("paddle.")


def param_groups(optimizer: Optimizer) -> list[ParamGroup]:
    """The live list of an optimizer's groups, or an empty one if it was given plain parameters."""
    # Not through a property of ours, which gives a GradScaler something else.
    own = getattr(optimizer, "__dict__", {})
    groups = own.get("_param_groups") or getattr(optimizer, "_param_groups", None)
    return groups if groups and isinstance(groups[0], dict) else []


def stepped_parameters(optimizer: Optimizer) -> list[tuple[paddle.Tensor, ParamGroup]]:
    """An optimizer's parameters, each with its group, which is empty if there are none."""
    groups = param_groups(optimizer)
    if not groups:
        return [(parameter, {}) for parameter in getattr(optimizer, "_parameter_list", None) or ()]
    return [(parameter, group) for group in groups for parameter in group["params"]]


class _Placeholder:
    def __init__(self) -> None:
        self.dtype, self.optimize_attr = None, {"learning_rate": 1.0}


def construct(optimizer: Optimizer, init: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Calls Paddle's `__init__`, which reads a first parameter even where there is none."""
    given = arguments.get("parameters")
    if given is None or isinstance(given, paddle.Tensor | dict):
        return init(**arguments)
    given = list(given)
    first = given[0].get("params") if given and isinstance(given[0], dict) else given
    if not isinstance(first, list | tuple) or first:
        return init(**arguments | {"parameters": given})
    init(**arguments | {"parameters": [{"params": [_Placeholder()]}, *given]})
    del optimizer._parameter_list[0], optimizer._param_groups[0]
    optimizer._dtype = next((p.dtype for p, _ in stepped_parameters(optimizer)), None)
    return None


def without_caches(fields: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's fields, less what an eager step keeps of Paddle's programs."""
    is_eager = paddle.in_dynamic_mode()
    return fields | ({"helper": None, "_learning_rate_map": {}} if is_eager else {})


def fuse_state(optimizer: Optimizer, has_grown: bool) -> bool:
    """Does what `use_fusion_storage` has asked for. Returns whether the state has moved."""
    if not getattr(optimizer, "_use_fusion_storage", False) or param_groups(optimizer):
        return False
    if has_grown:
        optimizer.need_refuse()
    before = optimizer.fused_buffer_version
    optimizer._maybe_refuse()
    return bool(optimizer.fused_buffer_version != before)


def parameters_of(optimizer: Optimizer, group: ParamGroup) -> list[paddle.Tensor]:
    return group["params"] if group else optimizer._parameter_list


def option_of(optimizer: Optimizer, group: ParamGroup, name: str) -> Any:
    """An argument of the optimizer's, as it holds for a group. None if it takes no such one."""
    if name in group:
        return group[name]
    if group and name in optimizer._default_dict:
        return optimizer._default_dict[name]
    return getattr(optimizer, f"_{name}", None)


def options_of(optimizer: Optimizer, names: tuple[str, ...]) -> list[Any]:
    """Arguments of the optimizer as a whole."""
    return [getattr(optimizer, f"_{name}", None) for name in names]


def default_options(optimizer: Optimizer) -> dict[str, Any]:
    """A step overwrites the attributes of these names with each group's values in turn."""
    return getattr(optimizer, "_default_dict", {})


def set_option(optimizer: Optimizer, name: str, value: Any) -> None:
    setattr(optimizer, f"_{name}", value)
    if name in optimizer._default_dict:  # for later groups
        optimizer._default_dict[name] = value


def add_option(optimizer: Optimizer, name: str, value: Any) -> None:
    """Gives it an argument that its Paddle class lacks, and that groups may set."""
    optimizer._default_dict[name] = value
    set_option(optimizer, name, value)


def coefficient_of(regularizer: Any) -> float:
    return float(regularizer._coeff)


def scheduler_of(optimizer: Optimizer) -> Any | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def has_stepped(optimizer: Optimizer) -> bool:
    """Paddle's optimizers make a tensor of their learning rate in their first step."""
    return bool(vars(optimizer).get("has_stepped") or optimizer._learning_rate_map)


def rate_in_program(optimizer: Optimizer, parameter: Any, gradient: Any) -> Any:
    return optimizer._create_param_lr((parameter, gradient))


def run_update_pass(optimizer: Optimizer, group: ParamGroup, pairs: list[Any]) -> None:
    """Runs what Paddle does after the clip, which calls `_append_optimize_op` for each tensor."""
    pairs = optimizer.append_regularization_ops(pairs, optimizer.regularization)
    optimizer._create_optimization_pass({**group, "params": pairs} if group else pairs)


def run_stock_update(kind: Any, optimizer: Optimizer, block: Any, param_and_grad: Any) -> None:
    """Runs the update of one of Paddle's classes, which need not be the optimizer's own.

    After Paddle 3.3, some of them take their learning rate in float64.
    """
    dtype, own_rate = _rate_dtype(kind, optimizer._dtype), optimizer._create_param_lr
    optimizer._create_param_lr = lambda pair: cast(own_rate(pair), dtype)
    try:
        kind._append_optimize_op(optimizer, block, param_and_grad)
    finally:
        del optimizer._create_param_lr


@cache
def _rate_dtype(kind: Any, weights_dtype: Any) -> Any:
    with paddle.utils.unique_name.guard():
        probe = kind(parameters=[paddle.empty([1], weights_dtype)])
        probe._create_global_learning_rate()
    return probe._global_learning_rate().dtype


def allow_no_gradients(optimizer: Optimizer) -> None:
    """Turns off Paddle's multi-tensor update for one call, since it fails on an empty list."""
    name = "_append_optimize_multi_tensor_op"
    if getattr(optimizer, "_use_multi_tensor", False):
        setattr(optimizer, name, lambda *_, **__: delattr(optimizer, name))


def optimizer_has_detour() -> bool:
    """Whether a mode is on in which Paddle's `_apply_optimize` swaps or drops the gradients."""
    automatic = sys.modules.get("paddle.distributed.auto_parallel.auto_dp_utils")
    return bool(
        getattr(paddle.optimizer.optimizer, "g_shard_bypass_dygraph_optimizer", False)
        or (automatic and automatic.in_auto_dp_mode())
        or fsdp_context() is not None
    )


def fsdp_context() -> Any | None:
    """What `fully_shard` has registered for the optimizer's step, wherever this Paddle keeps it."""
    for name in _FSDP_REGISTRIES:
        find = getattr(sys.modules.get(name), "get_fsdp_context", None)
        if find is not None and (context := find()) is not None:
            return context
    return None


def skip_flag(optimizer: Optimizer) -> Any:
    """What GradScaler has left on an optimizer: None, a bool or a tensor."""
    return optimizer._get_auxiliary_var("found_inf")


def set_skip_flag(optimizer: Optimizer, flag: Any) -> None:
    optimizer._set_auxiliary_var("found_inf", flag)


def create_state(optimizer: Optimizer, parameter: paddle.Tensor, group: ParamGroup) -> None:
    """Does nothing if it exists."""
    if optimizer.helper is None:
        optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
    block = paddle.base.framework.default_main_program().global_block()
    optimizer._create_accumulators(
        block, {**group, "params": [parameter]} if group else [parameter]
    )


def create_lazy_state(optimizer: Optimizer, parameter: paddle.Tensor, group: ParamGroup) -> None:
    """Makes state as `create_state` does, but with no memory until `adopt` gives it some.

    Filling Adam's moments with zeros takes as long as reading them from a file.
    """
    known = [kind._create_accumulators for kind in (paddle.optimizer.Adam, paddle.optimizer.AdamW)]
    is_known = type(optimizer)._create_accumulators in known
    if not is_known or tables_of(optimizer).entries(parameter) or parameter.size < 2:
        return create_state(optimizer, parameter, group)
    small = paddle.zeros([2], parameter.dtype)
    small.name = parameter.name
    create_state(optimizer, small, group)
    for held, key in tables_of(optimizer).entries(parameter).values():
        if held[key].shape == [2]:
            held[key].get_tensor()._set_dims(parameter.shape)
    return None


def makes_state_late(optimizer: Optimizer) -> bool:
    return type(optimizer)._create_accumulators is paddle.optimizer.Optimizer._create_accumulators


def add_accumulator(
    optimizer: Optimizer, field: str, parameter: paddle.Tensor, dtype: str, shape: list[int] | None
) -> None:
    optimizer._add_accumulator(field, parameter, dtype=dtype, shape=shape)


def drop_state(optimizer: Optimizer, parameter: paddle.Tensor) -> None:
    for held, key in tables_of(optimizer).entries(parameter).values():
        del held[key]
    _created_names(optimizer).discard(parameter.name)


def _created_names(optimizer: Optimizer) -> set[str]:
    """The live set of the parameters whose state has been made."""
    return next((vars(optimizer)[name] for name in _CREATED if name in vars(optimizer)), set())


def pending_state(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer._accumulators_holder


def leave_pending_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer._accumulators_holder = state


def overridden_hooks(kind: type, below: type) -> set[str]:
    """The steps of Paddle's update that a class replaces, in the bases that come before `below`."""
    stock = [each for each in kind.__mro__ if each.__module__.startswith("paddle.")]
    hooks = {n for each in stock for n, f in vars(each).items() if callable(f) and n[:2] != "__"}
    hooks = {name for name in hooks if name.startswith("_") or name == "append_regularization_ops"}
    hooks -= {"_add_param_group", "_set_auxiliary_var", "_get_auxiliary_var"}  # no part of it
    own = (each for each in kind.__mro__[: kind.__mro__.index(below)] if each not in stock)
    return {name for each in own for name in vars(each)} & hooks


def take_pending_state(optimizer: Optimizer) -> dict[str, Any]:
    """What `set_state_dict` has left for accumulators that do not exist yet, by their names."""
    pending, optimizer._accumulators_holder = optimizer._accumulators_holder, {}
    return pending


def forget_state_lists(optimizer: Optimizer) -> None:
    """Drops the lists of `use_multi_tensor`, which the next step then makes anew."""
    for lists in vars(optimizer).values():
        if isinstance(lists, dict) and {"FP32_DenseTensor", "FP32_LODTensor"} & lists.keys():
            for by_group in lists.values():
                for each in by_group or ():
                    if each:
                        each.clear()


def state_undoer(optimizer: Optimizer) -> Callable[[], None]:
    fields = dict(vars(optimizer))
    undo_tables = tables_of(optimizer).undoer(
        optimizer._accumulators_holder, _created_names(optimizer)
    )

    def undo() -> None:
        vars(optimizer).update(fields)
        undo_tables()

    return undo

"""Applies sharding policies. It builds and checks every replacement before it changes the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

from paddle import Tensor, nn

from paddle_moe import _checks
from paddle_moe._paddle.fleet import fleet_topology
from paddle_moe._paddle.tensors import has_float_values, has_forward_hooks, take_over
from paddle_moe.comm import collectives
from paddle_moe.interop import data_parallel
from paddle_moe.layout import records
from paddle_moe.layout.expert_lists import require_untied
from paddle_moe.layout.layout import Layout, require_layout, require_same_sharding
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.replica_check import broadcast_to_replicas, fingerprint_of
from paddle_moe.layout.spec import spec_of
from paddle_moe.sharding.earlier_optimizers import retire, shard_optimizer_state
from paddle_moe.sharding.embedding import Embedding
from paddle_moe.sharding.layers import RowParallelLinear
from paddle_moe.sharding.lazy_init import is_unfilled
from paddle_moe.sharding.policy import ModulePolicyDescription, Policy, policy_for
from paddle_moe.sharding.shards import assign_layout, pair_bias, require_matching_biases
from paddle_moe.sharding.stages import OnOtherStage

_Model = TypeVar("_Model", bound=nn.Layer)
_Descriptions = dict[type, ModulePolicyDescription]
_LAYOUT = "sharded_over"
_UNSHARDED = "unsharded_attributes"
_PLAIN_LAYERS = (nn.Linear, Embedding, nn.Embedding, nn.Dropout)


def shard_model(
    model: _Model,
    layout: Layout,
    policy: Policy | type[Policy] | None = None,
    *,
    is_stage: bool = False,
) -> _Model:
    """Shards a model in place, down to what this rank holds. Every rank must call it.

    It builds and checks every replacement first, so if any rank raises, none has changed its model.
    Parameters stay the same objects, so ties hold, and replicas take the first rank's values. An
    optimizer may exist already, and its state is then sharded with the weights.

    - A layer with a registered policy is sharded in any model, unless a policy around it describes
      its class or replaces it.
    - With `pp` above 1, a policy must divide the model into stages, or each stage must pass its own
      part. Otherwise it raises, since every stage would hold the whole model.
    - It raises for a replacement that would drop a layer's weights, `forward` or hooks, such as
      those of a LoRA layer. Add adapters after sharding.
    - It raises for weights that were made under `paddle.LazyGuard` and have no values yet. To build
      only a rank's own shards, pass `layout` to `CausalLM` or `from_pretrained`.
    - It raises for a trained weight that is tied between a dense layer and an expert of
      `declare_experts`, if `ep` is above 1.

    Args:
        model: The whole model.
        layout: The parallel layout.
        policy: How to shard it: by default the policy that is registered for its class.
        is_stage: Says that each pipeline stage has built its own part of a larger model. It is
            needed only where no policy makes the stages, and their models look alike.

    Returns:
        The same model.

    Raises:
        ValueError: Neither the model nor a layer has a policy, or the model is sharded already, or
            it does not fit the layout.
    """
    require_layout(layout)
    with collectives.failing_together(layout.world):
        _checks.instance("model", model, nn.Layer, "a paddle.nn.Layer")
        if any(map(layout_of, model.sublayers(include_self=True))):
            raise ValueError("The model is sharded already. Shard it only once.")
        for spec in map(spec_of, model.parameters()):
            if spec.expert_number is not None:
                require_same_sharding(spec, layout.grid, "shard_model")
        changes = _ModelChanges(layout)
        policies = list(_follow_policies(model, policy, changes))
        if not policies:
            raise ValueError(
                f"No policy is registered for {type(model).__name__}. Pass policy=..., or decorate "
                f"one with @paddle_moe.sharding.register_policy({type(model).__name__})."
            )
        changes.check(model)
        is_stage = _checks.flag("is_stage", is_stage)
    if layout.pp > 1:
        _require_stages(model, layout, changes, is_stage)
    before = model.parameters()
    changes.apply()
    remember_names(model)
    for each in model.sublayers(include_self=True):
        setattr(each, _LAYOUT, layout)
    for each in model.parameters():
        assign_layout(each, layout)
    records.note_grid(model.parameters(), layout.grid)
    retire(before, model.parameters(), "shard_model")
    # Ranks that were not seeded alike would otherwise train different models, without a sign.
    broadcast_to_replicas([each for each in model.parameters() if not is_unfilled(each)], layout)
    for each in policies:
        each.postprocess()
    return model


def layout_of(model: nn.Layer) -> Layout | None:
    return getattr(model, _LAYOUT, None)


def unsharded_attributes(layer: nn.Layer) -> dict[str, Any]:
    """The values that a policy has replaced, by attribute names without a leading underscore."""
    return getattr(layer, _UNSHARDED, {})


def _require_stages(
    model: nn.Layer, layout: Layout, changes: "_ModelChanges", is_stage: bool
) -> None:
    """Stages that hold the same weights would each count them in the norm, and train apart."""
    topology = fleet_topology()
    is_stage |= topology is not None and topology.get_pipe_parallel_world_size() > 1
    held = [(name, list(each.shape)) for name, each in model.named_parameters()]
    replaced = [(name, type(value).__name__) for _, name, value in changes.assignments]
    own = [layout.pp_rank] if is_stage else [held, replaced, changes.dropped]
    # Like layers of one larger model have both other names of Paddle's and other values.
    tensors = [p for p in model.parameters() if not is_unfilled(p) and has_float_values(p)]
    names, values = [p.name for p in tensors], list(map(fingerprint_of, tensors))
    is_alike, has_same_names, has_same_values = (
        len(collectives.all_gather_distinct(each, layout.pp_group)) == 1
        for each in (own, names, values)
    )
    is_uncut = bool(held) and is_alike and (has_same_names or has_same_values)
    error = ValueError(
        f"The layout has pp={layout.pp}, but no policy splits this {type(model).__name__} into "
        "pipeline stages, so every stage would hold all of it. Use pp=1. If each stage has built "
        "its own part of a larger model, pass is_stage=True."
    )
    collectives.raise_together(error if is_uncut else None, layout.world)


def _follow_policies(model: nn.Layer, given: Any, changes: "_ModelChanges") -> Iterator[Policy]:
    """Collects the changes that all policies ask for, and yields each policy."""

    def started(each: Any, layer: nn.Layer, descriptions: _Descriptions) -> Policy:
        policy = each() if isinstance(each, type) and issubclass(each, Policy) else each
        _checks.instance("policy", policy, Policy, "a paddle_moe.sharding.Policy")
        policy.model, policy.layout = layer, changes.layout
        policy.preprocess()
        descriptions |= policy.module_policy()
        return policy

    # For one class, the model's own policy comes first, and then that of the nearest layer.
    first: _Descriptions = {}
    last: _Descriptions = {}
    nested: dict[str, _Descriptions] = {}  # by the path of a layer
    if (own := policy_for(model) if given is None else given) is not None:
        yield started(own, model, first)
    for each in dict.fromkeys(map(policy_for, model.sublayers(include_self=True))):
        if each and each.applies_inside_other_models and each is not own:
            yield started(each, model, last)
    for path, layer in model.named_sublayers(include_self=True):
        inner = nested[path] = dict(nested.get(path.rpartition(".")[0], {}))
        if not changes.keeps(path):
            continue
        each = policy_for(layer, inner | first) if path and id(layer) not in changes.gone else None
        if each and not each.applies_inside_other_models:
            yield started(each, layer, inner)
        descriptions = last | inner | first
        kind = next((kind for kind in type(layer).__mro__ if kind in descriptions), None)
        if kind is not None:
            changes.describe(path or type(model).__name__, layer, descriptions[kind])
            if changes.drop(path, descriptions[kind]) and kind in inner and kind not in first:
                raise ValueError(
                    f"pp={changes.layout.pp} would split {path} into pipeline stages, but not the "
                    f"{type(model).__name__} around it. Use pp=1, or describe {kind.__name__} in "
                    "a policy for the whole model."
                )


@dataclass
class _ModelChanges:
    """Collects and checks the replacements that policies ask for, and then applies them all."""

    layout: Layout
    assignments: list[tuple[Any, str, Any]] = field(default_factory=list)
    replaced: list[tuple[Any, str, Any]] = field(default_factory=list)  # attributes, as they were
    # By id of the parameter: itself, and what it is to become.
    successors: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    covered: set[tuple[int, str]] = field(default_factory=set)  # (id of layer, name of parameter)
    dropped: tuple[str, ...] = ()  # the paths of other stages' layers, each with a dot
    gone: set[int] = field(default_factory=set)  # the ids of layers that a replacement leaves out

    def keeps(self, path: str) -> bool:
        """Whether that layer stays on this pipeline stage."""
        return not f"{path}.".startswith(self.dropped)

    def describe(self, path: str, layer: nn.Layer, description: ModulePolicyDescription) -> None:
        _checks.instance(
            "A module_policy value",
            description,
            ModulePolicyDescription,
            "a ModulePolicyDescription",
        )
        for suffix, value in description.attribute_replacement.items():
            owner, name, old = _resolve(path, layer, suffix, object)
            self.assignments.append((owner, name, value))
            self.replaced.append((owner, name, old))
        is_even: dict[int, bool] = {}  # by the width of a part, how the latest one was cut
        replacements = description.param_replacement
        for suffix in sorted(replacements, key=lambda each: "bias" in each.rpartition(".")[2]):
            owner, name, old = _resolve(path, layer, suffix, Tensor)
            weight = getattr(owner, name.replace("bias", "weight"), None)
            _, cut = self.successors.get(id(weight), (None, None))
            if cut is not None and cut.ndim == old.ndim + 1 and _cut_parts(cut):
                pair_bias(old, cut)
            self._succeed(f"{path}.{suffix}", owner, name, replacements[suffix](old, self.layout))
            is_even |= _cut_parts(self.successors[id(old)][1])
        for each in description.sub_module_replacement:
            owner, name, old = _resolve(path, layer, each.suffix, nn.Layer)
            rows = getattr(getattr(old, "weight", None), "shape", None) or [0]
            takes_even_cut = each.target_module is RowParallelLinear and is_even.get(rows[0])
            try:
                options = ({"granularity": 1} if takes_even_cut else {}) | each.kwargs
                new = each.target_module(old, self.layout, **options)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{path}.{each.suffix}: {error}") from error
            _checks.instance(f"The replacement of {path}.{each.suffix}", new, nn.Layer, "a layer")
            _check_replacement(f"{path}.{each.suffix}", old, new, each.target_module)
            self.assignments.append((owner, name, new))
            self.gone |= {*map(id, old.sublayers(True))} - {*map(id, new.sublayers(True))}
            for own_name, parameter in new.named_parameters(include_sublayers=False):
                is_even |= _cut_parts(parameter)
                previous = getattr(old, own_name, None)
                if isinstance(previous, Tensor) and previous is not parameter:
                    self._succeed(f"{path}.{each.suffix}.{own_name}", old, own_name, parameter)
                    self.assignments.append((new, own_name, previous))

    def drop(self, path: str, description: ModulePolicyDescription) -> bool:
        """Notes which sublayers go to other stages, and returns whether there are any."""
        given = description.attribute_replacement.items()
        own = [f"{path}.{s}.".lstrip(".") for s, new in given if isinstance(new, OnOtherStage)]
        self.dropped += tuple(own)
        return bool(own)

    def _succeed(self, path: str, owner: nn.Layer, name: str, new: Tensor) -> None:
        _checks.instance(f"The replacement of {path}", new, Tensor, "a parameter")
        old = getattr(owner, name)
        _, first = self.successors.setdefault(id(old), (old, new))
        if (first.shape, spec_of(first).shard) != (new.shape, spec_of(new).shard):
            raise ValueError(
                f"{path} is tied to a weight that the policy shards in another way, or two "
                "policies shard it differently. Shard it in one way."
            )
        self.covered.add((id(owner), name))

    def check(self, model: nn.Layer) -> None:
        data_parallel.require_unwrapped(self._cut())
        require_untied(model)
        for path, layer in model.named_sublayers(include_self=True):
            own = layer.parameters(include_sublayers=False)
            require_matching_biases(self.successors.get(id(each), (each, each))[1] for each in own)
            for name, parameter in layer.named_parameters(include_sublayers=False):
                is_left = id(parameter) in self.successors and (id(layer), name) not in self.covered
                if is_left and self.keeps(path):
                    raise ValueError(
                        f"{path}.{name} is tied to a weight that the policy shards, but its own "
                        "layer would expect it whole. Replace that layer too."
                    )

    def _cut(self) -> list[Tensor]:
        return [old for old, new in self.successors.values() if old.shape != new.shape]

    def apply(self) -> None:
        shard_optimizer_state(self._cut())
        for old, new in self.successors.values():
            take_over(old, new)
        for owner, name, old in self.replaced:
            if isinstance(owner, nn.Layer) and not isinstance(old, nn.Layer):
                vars(owner).setdefault(_UNSHARDED, {})[name.lstrip("_")] = old
        for owner, name, value in self.assignments:
            if isinstance(value, nn.Layer) and not getattr(owner, name).training:
                value.eval()
            setattr(owner, name, value)


def _cut_parts(parameter: Tensor) -> dict[int, bool]:
    """If its columns are sharded: the width of each part, and whether the cut had to be even."""
    spec = spec_of(parameter)
    if spec.parts is None or spec.shape[-1:] == spec.local_shape[-1:]:
        return {}
    columns = spec.parts.columns(spec.shape[-1])
    return {each.width * each.groups: spec.parts.needs_even_cut for each in columns}


def _resolve(path: str, layer: nn.Layer, suffix: str, kind: type) -> tuple[Any, str, Any]:
    *parents, name = suffix.split(".")
    try:
        owner = reduce(getattr, parents, layer)
        value = getattr(owner, name)
    except AttributeError:
        raise ValueError(
            f"The policy names '{suffix}', but {path} has nothing by that name."
        ) from None
    _checks.instance(f"{path}.{suffix}", value, kind, f"a {kind.__name__}")
    return owner, name, value


def _check_replacement(path: str, old: nn.Layer, new: nn.Layer, target_module: object) -> None:
    """Raises if a policy's new layer would lose a tensor, forward or hook of the old one."""
    kinds = f"{path} is a {type(old).__name__}, and its replacement, a {type(new).__name__},"
    had, has = _tensors(old), _tensors(new)
    # Any tensor that is neither one of the old ones nor its shard may have them merged into it.
    is_only_cut = {each.name for each in has.values()} <= {each.name for each in had.values()}
    if is_only_cut and (lost := _without_successor(had, has)):
        raise ValueError(
            f"{kinds} would lose its {', '.join(lost)}. Merge them into the weight first, or give "
            "the policy a target_module that keeps them."
        )
    if type(new) is target_module and type(new).__module__.startswith("paddle_moe."):
        original = next((kind for kind in _PLAIN_LAYERS if isinstance(old, kind)), type(old))
        if type(old).forward is not original.forward or has_forward_hooks(old):
            raise ValueError(
                f"{kinds} would run neither its own forward nor its hooks. Register hooks after "
                "shard_model, or give the policy a function of your own as target_module."
            )


def _tensors(layer: nn.Layer) -> dict[str, Tensor]:
    return dict([*layer.named_parameters(), *layer.named_buffers()])


def _without_successor(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> list[str]:
    """A shard has the place of its whole in the layer, or else Paddle's name for it."""
    names = {each.name for each in others.values()}
    return [key for key, each in tensors.items() if key not in others and each.name not in names]

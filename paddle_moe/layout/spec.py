"""Reads a parameter's attributes into a Spec, which says what it is and how it is sharded."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from paddle_moe._paddle.fleet import FleetTie
from paddle_moe.layout.shard import Parts, Shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

LABELS = ("dense", "expert", "gate", "norm")
SUM_AXES = ("dp", "stage", "expert_dp", "expert_replicas")  # in the order that all ranks follow
_EXPERT_ATTRIBUTES = ("is_expert", "no_sync", "expert", "is_moe_param")
_DECLARED, _FLEET_TIE = "declared_spec", "tied_by_fleet"


class _Declared(TypedDict, total=False):
    """Lists the fields of a Spec that only our own layers set."""

    shard: Shard
    parts: Parts
    bias: bool
    layout: Any
    expert_number: int


@dataclass(frozen=True, slots=True)
class Spec:
    """Says what a parameter is, and how this rank's tensor relates to the unsharded weight."""

    name: str = field(compare=False)  # in the model if that is known, and else Paddle's
    paddle_name: str = field(compare=False)
    local_shape: tuple[int, ...] = field(compare=False)
    frozen: bool = field(compare=False)
    shape: tuple[int, ...]  # of the whole, unsharded weight
    split: bool  # over tp, or over expert_tp on an expert
    split_axis: int | None  # if one of fleet's layers has sharded it
    expert: bool
    expert_over_tp: bool  # whole experts on the ranks of tp, which is a dense split in all but name
    expert_group: str
    stacked: bool  # its first axis counts experts
    all_experts: bool  # it holds every expert of its layer, so no rank has others
    no_sync: bool  # DataParallel leaves it out
    first_copy: bool  # of a weight that is tied across pipeline stages
    later_copy: bool
    tie_name: str
    fleets_sums: int  # how many all-reduces of fleet's pipeline add up this copy of a tied weight
    on_every_stage: bool  # with the same gradient, so that nothing has to sum it
    sequence_parallel: bool
    gate: bool
    norm: bool
    embedding: bool  # or head
    clipped: bool
    # Only our own layers know these.
    shard: Shard | None = None  # this rank's part
    parts: Parts | None = None  # fused side by side on its last axis, as gate and up are
    bias: bool = False
    layout: Any = None  # the Layout that it was sharded over
    expert_number: int | None = None  # among those of all ranks, if it is in a list of experts

    @property
    def is_tied(self) -> bool:
        return self.first_copy or self.later_copy

    @property
    def enters_norm(self) -> bool:
        return self.clipped and not self.later_copy

    @property
    def label(self) -> str:
        if self.expert or self.expert_over_tp:
            return "expert"
        return "gate" if self.gate else "norm" if self.norm else "dense"

    @property
    def replica_axis(self) -> str:
        """The axis of the grid whose ranks hold the same values."""
        if self.expert:
            return "expert_dp" if self.split else "expert_replicas"
        return "dp" if self.split else "stage"

    @property
    def sum_axis(self) -> str:
        """The axis that its gradient is summed over, to be divided by `dp`."""
        is_partial = self.sequence_parallel and not self.split
        if self.expert:
            return "expert_replicas" if is_partial else "expert_dp"
        return "stage" if is_partial else "dp"


def spec_of(parameter: object) -> Spec:
    """Reads what our layers have declared, and the attributes of users, fleet and trainers."""

    def has(name: str) -> bool:
        return bool(getattr(parameter, name, False))

    declared: _Declared = getattr(parameter, _DECLARED, _Declared())
    shard, local_shape = declared.get("shard"), tuple(getattr(parameter, "shape", ()))
    color, tie = _color(parameter), getattr(parameter, _FLEET_TIE, None)
    firstly_shared = getattr(parameter, "is_firstly_shared", None) if tie is None else tie.is_first
    tie_name = getattr(parameter, "shared_weight_name", "") if tie is None else tie.name
    need_clip = getattr(parameter, "need_clip", True)
    expert = color.get("color") == "moe_expert" or any(map(has, _EXPERT_ATTRIBUTES))
    expert_over_tp = has("mp_moe") and not expert
    return Spec(
        name=name_of(parameter),
        paddle_name=str(getattr(parameter, "name", "?")),
        local_shape=local_shape,
        frozen=has("stop_gradient"),
        shape=local_shape if shard is None else shard.whole_shape,
        split=has("is_distributed") or expert_over_tp,
        split_axis=getattr(parameter, "split_axis", None),
        expert=expert,
        expert_over_tp=expert_over_tp,
        expert_group=str(getattr(parameter, "group_name", None) or "expert"),
        stacked=has("is_stacked"),
        all_experts=getattr(parameter, "no_sync", None) is False,
        no_sync=has("no_sync"),
        first_copy=bool(firstly_shared),
        later_copy=firstly_shared is not None and not firstly_shared,
        tie_name=str(tie_name or color.get("shared_weight_name", "")),
        fleets_sums=0 if tie is None else tie.sums,
        on_every_stage=need_clip == "pp_non_distributed" and firstly_shared is None,
        sequence_parallel=has("sequence_parallel"),
        gate=has("is_gate"),
        norm=has("is_norm"),
        embedding=has("is_embedding"),
        clipped=need_clip is not False,
        **declared,
    )


def name_of(parameter: Any) -> str:
    return str(getattr(parameter, "name_in_model", None) or getattr(parameter, "name", "?"))


def declare(parameter: object, **fields: "Unpack[_Declared]") -> None:
    """Records what a layer of ours knows. What Paddle must know too, it sets as attributes."""
    setattr(parameter, _DECLARED, getattr(parameter, _DECLARED, {}) | fields)


def ranks_of_color(parameter: object) -> list[int] | None:
    """The ranks that fleet's `split_param` partitions it over, if it has a group of its own."""
    return getattr(_color(parameter).get("group"), "ranks", None)


def _color(parameter: object) -> dict[str, Any]:
    return color if isinstance(color := getattr(parameter, "color", None), dict) else {}


def set_fleet_tie(parameter: object, tie: FleetTie | None) -> None:
    """Marks a pipeline's parameter with its tie, or with None if it has none."""
    setattr(parameter, _FLEET_TIE, tie)


def is_in_a_seen_pipeline(parameter: object) -> bool:
    return hasattr(parameter, _FLEET_TIE)


def copy_attributes(twin: object, parameter: object) -> None:
    """Gives a deep copy the attributes that Paddle has dropped."""
    of_gradients = {"main_grad", "clear_grad", "clear_gradient"}
    for name in vars(parameter).keys() - vars(twin).keys() - of_gradients:
        setattr(twin, name, getattr(parameter, name))

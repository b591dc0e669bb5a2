"""Reads the loose attributes that users, fleet and trainers put on parameters."""

from typing import Any, TypedDict

from paddle_moe._paddle.pipelines import FleetTie

_FLEET_TIE = "tied_by_fleet"


class Marks(TypedDict):
    """The fields of a `Spec` that follow from them."""

    split: bool
    split_axis: int | None
    expert: bool
    expert_over_tp: bool
    expert_group: str
    stacked: bool
    all_experts: bool
    no_sync: bool
    first_copy: bool
    later_copy: bool
    tie_name: str
    fleets_sums: int
    on_every_stage: bool
    sequence_parallel: bool
    gate: bool
    norm: bool
    embedding: bool
    clipped: bool


def read(parameter: object) -> Marks:
    def has(name: str) -> bool:
        return bool(getattr(parameter, name, False))

    color, tie = _color(parameter), getattr(parameter, _FLEET_TIE, None)
    firstly_shared = getattr(parameter, "is_firstly_shared", None) if tie is None else tie.is_first
    tie_name = getattr(parameter, "shared_weight_name", "") if tie is None else tie.name
    need_clip = getattr(parameter, "need_clip", True)
    expert = color.get("color") == "moe_expert" or any(
        map(has, ("is_expert", "no_sync", "expert", "is_moe_param"))
    )
    expert_over_tp = has("mp_moe") and not expert
    return Marks(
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
    )


def ranks_of_color(parameter: object) -> list[int] | None:
    """The ranks that fleet's `split_param` slices it over, if it has a group of its own."""
    return getattr(_color(parameter).get("group"), "ranks", None)


def _color(parameter: object) -> dict[str, Any]:
    return color if isinstance(color := getattr(parameter, "color", None), dict) else {}


def set_fleet_tie(parameter: object, tie: FleetTie | None) -> None:
    """Marks a pipeline's parameter with its tie, or with None if it has none."""
    setattr(parameter, _FLEET_TIE, tie)


def is_in_a_seen_pipeline(parameter: object) -> bool:
    return hasattr(parameter, _FLEET_TIE)


def copy_to(twin: object, parameter: object) -> None:
    """Gives a deep copy the attributes that Paddle has dropped."""
    of_gradients = {"main_grad", "clear_grad", "clear_gradient"}
    for name in vars(parameter).keys() - vars(twin).keys() - of_gradients:
        setattr(twin, name, getattr(parameter, name))

"""The one record of what a parameter is, and of how it is spread over ranks."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from paddle_moe.interop import marks
from paddle_moe.layout.names import name_of
from paddle_moe.layout.parts import Parts
from paddle_moe.layout.shard import Shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

LABELS = ("dense", "expert", "gate", "norm")
SUM_AXES = ("dp", "stage", "expert_dp", "expert_copies")  # in the order that all ranks follow
_DECLARED = "declared_spec"


class _Declared(TypedDict, total=False):
    shard: Shard
    parts: Parts
    bias: bool
    layout: Any


@dataclass(frozen=True, slots=True)
class Spec:
    name: str = field(compare=False)
    shape: tuple[int, ...]  # of the whole, unsharded weight
    split: bool  # over tp, or over expert_tp on an expert
    split_axis: int | None  # if one of fleet's layers has cut it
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
    def copies_axis(self) -> str:
        """The axis of the grid whose ranks hold the same values."""
        if self.expert:
            return "expert_dp" if self.split else "expert_copies"
        return "dp" if self.split else "stage"

    @property
    def sum_axis(self) -> str:
        """The axis that its gradient is summed over, to be divided by `dp`."""
        is_partial = self.sequence_parallel and not self.split
        if self.expert:
            return "expert_copies" if is_partial else "expert_dp"
        return "stage" if is_partial else "dp"


def spec_of(parameter: object) -> Spec:
    """Made from what our layers have declared, and from the marks that it has now."""
    declared: _Declared = getattr(parameter, _DECLARED, _Declared())
    shard = declared.get("shard")
    shape = tuple(getattr(parameter, "shape", ())) if shard is None else shard.whole_shape
    return Spec(name_of(parameter), shape, **marks.read(parameter), **declared)


def declare(parameter: object, **fields: "Unpack[_Declared]") -> None:
    """Records what a layer of ours knows. What Paddle must know too, it sets as marks."""
    setattr(parameter, _DECLARED, getattr(parameter, _DECLARED, {}) | fields)

"""Records what has been done to each parameter: who wraps it, who reduces it, what waits for it.

Records are kept apart from the parameters, so that no copy or file takes them along.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from paddle import Tensor

from paddle_moe.comm.collectives import Group
from paddle_moe.layout.grid import Grid
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import spec_of

_Value = TypeVar("_Value")


class ByParameter(Generic[_Value]):
    """Maps parameters to values while they live. WeakKeyDictionary would compare tensors."""

    def __init__(self) -> None:
        self._values: dict[int, _Value] = {}

    def get(self, parameter: object) -> _Value | None:
        return self._values.get(id(parameter))

    def add(self, parameter: object, value: _Value) -> _Value:
        weakref.finalize(parameter, self._values.pop, id(parameter)).atexit = False
        return self._values.setdefault(id(parameter), value)


class Reduction(NamedTuple):
    """Says how our reducer has last reduced a gradient."""

    layout: Layout
    ranks: list[int]  # that it was summed over
    is_whole: bool  # or each rank has only its ZeRO partition of the sum
    state: Callable[[], Any]  # a weak reference to the ReductionState


@dataclass(slots=True)
class Record:
    """Holds what wrappers, reducers and optimizers have noted about one parameter."""

    reduction: Reduction | None = None
    data_parallel: Group | None = None  # the ranks that a DataParallel averages it over
    is_skipped_by_data_parallel: bool = False
    is_our_shard: bool = False  # which DataParallel must not overwrite
    is_on_some_ranks: bool = False  # as a shard, an expert or a pipeline stage's layer is
    muon_choice: Any = None  # of the newest Muon that has the parameter
    hooks: set[object] = field(default_factory=set)  # that keep its gradient in Paddle's reach
    notices: dict[str, Any] = field(default_factory=dict)  # for its optimizers, by subject


_records: ByParameter[Record] = ByParameter()
_BLANK = Record()
version = 0  # rises whenever a parameter gets its first reducer of either kind


def read(parameter: object) -> Record:
    """Returns the record, which the caller must not change."""
    return _records.get(parameter) or _BLANK


def edit(parameter: object) -> Record:
    return _records.get(parameter) or _records.add(parameter, Record())


def note_reducer(parameter: Tensor, reducer: Reduction | Group) -> None:
    global version
    name = "reduction" if isinstance(reducer, Reduction) else "data_parallel"
    version += getattr(record := edit(parameter), name) is None
    setattr(record, name, reducer)


def note_grid(parameters: Iterable[Tensor], grid: Grid) -> None:
    """Notes which of the parameters differ between the ranks of this grid."""
    for each in () if grid.is_pure_data_parallel else parameters:
        if grid.degree(spec_of(each).replica_axis) < len(grid.places):
            edit(each).is_on_some_ranks = True

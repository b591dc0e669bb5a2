"""Defines the inputs of a clip or an optimizer step: its Gradients, and its StepContext."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.callers import Callers
from paddle_moe._paddle.optimizers import Optimizer, stepped_parameters
from paddle_moe._paddle.tensors import gradient_pairs
from paddle_moe.clip.result import ClipResult
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.topology import Topology

Pair = tuple[Tensor, Tensor | None]


class StepContext(NamedTuple):
    """Says who is stepping, and inside which wrappers, so that no lower layer reads the stack."""

    callers: Callers
    # Makes the checks that other people's reducers have left a parameter's gradient right.
    reducer_checks: Callable[..., Any]
    optimizer: Optimizer | None = None  # None if the user calls the clip
    group_clip: object = None  # the `grad_clip` that it has called for one of its groups
    in_whole_step: bool = False  # so that every group gets its turn, in order
    main_grad_first: bool = False
    guard: ClipResult | None = None  # whether all groups are finite, if this clip has only some
    error: Exception | None = None  # of the optimizer's, to be raised once the other ranks know
    # From a DistributedOptimizer, which has reduced the gradients.
    layout: Layout | None = None
    are_partitions: bool = False  # as ZeRO leaves them
    spans: Mapping[str, range] | None = None  # the elements of each partition, by name

    def lists_only_some(self, topology: Topology) -> bool:
        """Whether ZeRO has left this rank without a list of the other ranks' parameters."""
        return topology.uses_zero and not self.layout and not self.callers.fleet.zero_parameters


@dataclass
class Gradients:
    """Lists a step's gradients by group, as parameters or as (parameter, gradient) pairs."""

    lists: list[list[Any]]
    source: ops.Source
    summed: dict[int, Tensor] = field(default_factory=dict)  # partial DistTensors, by parameter id

    def parameters(self) -> list[Tensor]:
        are_pairs = self.source == ops.Source.PAIRS
        listed = (item for items in self.lists for item in items)
        return [item[0] for item in listed if _is_pair(item)] if are_pairs else list(listed)

    def known_parameters(self, context: StepContext) -> list[Tensor]:
        """The parameters, and those that have no gradient on this rank, each once."""
        fleet, stepped = context.callers.fleet, stepped_parameters(context.optimizer)
        listed = [*(fleet.zero_parameters or (each for each, _ in stepped)), *self.parameters()]
        whole = (fleet.unsplit.get(getattr(each, "name", ""), each) for each in listed)
        return list({id(each): each for each in whole}.values())

    def first_dist_tensor(self) -> Tensor | None:
        """The first parameter whose gradient is a DistTensor."""
        pairs = (pair for listed in self.pairs() for pair in listed if _is_pair(pair))
        return next((p for p, g in pairs if isinstance(g, Tensor) and g.is_dist()), None)

    def pairs(self) -> list[list[Pair]]:
        are_pairs = self.source == ops.Source.PAIRS
        return self.lists if are_pairs else [list(gradient_pairs(p)) for p in self.lists]


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


passed_on: ContextVar[StepContext | None] = ContextVar("step context", default=None)


@contextmanager
def passing_on(context: StepContext) -> Iterator[None]:
    """Gets a context through a user's `grad_clip` to the clips of ours that it calls."""
    token = passed_on.set(context)
    try:
        yield
    finally:
        passed_on.reset(token)

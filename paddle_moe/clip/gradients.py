"""What a clip is given: a step's gradients, and all that its caller knows of the job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.optimizers import Optimizer, stepped_parameters
from paddle_moe._paddle.tensors import gradient_pairs
from paddle_moe.clip.verdict import Verdict
from paddle_moe.interop import calls
from paddle_moe.layout.layout import Layout

Pair = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class ClipCall:
    optimizer: Optimizer
    grad_clip: object  # what it has called for one of its groups; None if it has no groups
    in_whole_step: bool  # whether every group gets its turn, in order
    main_grad_first: bool = False
    guard: Verdict | None = None  # on all groups, if this clip has only some
    refusal: Exception | None = None  # of the optimizer's, to be raised once the other ranks know
    # From a DistributedOptimizer, which has reduced the gradients.
    layout: Layout | None = None
    are_slices: bool = False
    spans: Mapping[str, range] | None = None


@dataclass
class Gradients:
    """Lists of parameters, or of (parameter, gradient) pairs: one for each group."""

    lists: list[list[Any]]
    source: ops.Source
    call: ClipCall | None = None
    summed: dict[int, Tensor] = field(default_factory=dict)  # partial ones, by id of the parameter

    def parameters(self) -> list[Tensor]:
        are_pairs = self.source == ops.Source.PAIRS
        listed = (item for items in self.lists for item in items)
        return [item[0] for item in listed if _is_pair(item)] if are_pairs else list(listed)

    def known_parameters(self) -> list[Tensor]:
        """The parameters, with those of the optimizer's that have no gradient on this rank."""
        stepped = stepped_parameters(self.call and self.call.optimizer)
        return [*(each for each, _ in stepped), *self.parameters()]

    def pairs(self) -> list[list[Pair]]:
        are_pairs = self.source == ops.Source.PAIRS
        return self.lists if are_pairs else [list(gradient_pairs(p)) for p in self.lists]


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


_announced: ContextVar[ClipCall | None] = ContextVar("clip call", default=None)


@contextmanager
def announcing(call: ClipCall | None) -> Iterator[None]:
    """Tells the clips that are called inside it who asks."""
    token = _announced.set(call)
    try:
        yield
    finally:
        _announced.reset(token)


def current_call() -> ClipCall | None:
    """What the calling optimizer has told us. None if no optimizer is asking."""
    if (call := _announced.get()) is not None:
        return call
    caller = calls.stock_caller()
    return None if caller is None else ClipCall(*caller, calls.in_whole_step())

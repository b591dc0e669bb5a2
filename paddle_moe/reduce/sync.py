"""Turns each rank's gradients into those of the mean loss over the global batch."""

from collections import deque
from collections.abc import Iterable

import paddle
from paddle import Tensor

from paddle_moe._paddle.amp import without_auto_cast
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.reduce.packed import Packed, require_reducible
from paddle_moe.reduce.plan import Plan, as_list
from paddle_moe.reduce.reducer import Reducer, agreed

# A job may reduce several models, or one in several calls.
_recent: deque[Reducer[Packed]] = deque(maxlen=16)


@paddle.no_grad()
@without_auto_cast()
def sync_gradients(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Reduces the gradients in place. Call it on every rank, between backward and the step.

    Each rank's loss must be the mean over its own slice of the batch. Dense gradients are averaged
    over `dp`. Experts' are summed over their replicas and divided by `dp`. Over `tp`,
    `sequence_parallel` copies are summed, and other copies compared and averaged. Weights that are
    tied across pipeline stages are summed. A gradient that only some ranks have counts as zero on
    the others, which receive it; one that no rank has stays None. Calling it after each of several
    micro-batches gives what one call after the last does.
    """
    require_layout(layout)
    try:
        given, failure = as_list(parameters), None
    except Exception as error:  # in the user's generator
        given, failure = None, error
    of_layout = (each for each in _recent if each.plan.layout is layout)
    known = next((each for each in of_layout if each.plan.changes(given) is not None), None)

    def plan_anew() -> Reducer[Packed]:
        if known is not None and known in _recent:
            _recent.remove(known)
        collectives.raise_together(failure, layout.world)
        check = require_reducible if layout.world_size > 1 else id
        _recent.appendleft(Reducer(Plan(given, layout, "sync_gradients", check), Packed))
        return _recent[0]

    if layout.world_size > 1:
        agreed(known, given, plan_anew).reduce()
    elif known is None:
        plan_anew()  # only to check the arguments

"""Recognises fleet's column-parallel layers, and listens to their calls."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear
from paddle.distributed.fleet.utils.sequence_parallel_utils import ColumnSequenceParallelLinear


def is_column_layer(layer: object) -> bool:
    return isinstance(layer, ColumnParallelLinear | ColumnSequenceParallelLinear)


@cache
def before_gathering_columns(listener: Callable[[Any], None]) -> None:
    """Calls it with each layer that has `gather_output`, before its forward."""
    original = ColumnParallelLinear.forward

    @wraps(original)
    def forward(layer: Any, x: Any) -> Any:
        if layer.gather_output:
            listener(layer)
        return original(layer, x)

    ColumnParallelLinear.forward = forward

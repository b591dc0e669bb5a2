"""The base of our layers, whose copies keep their parameters' marks."""

import copy
from typing import Any

from paddle import nn

from paddle_moe._paddle.patches import keep_gradients_when_tracing
from paddle_moe.interop import data_parallel
from paddle_moe.layout import spec


class MarkedLayer(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        keep_gradients_when_tracing()
        data_parallel.watch()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        for parameter in self.parameters():
            twin = memo[id(parameter)] = copy.deepcopy(parameter, memo)
            spec.copy_attributes(twin, parameter)
        layer: Any = object.__new__(type(self))
        memo[id(self)] = layer
        vars(layer).update(copy.deepcopy(vars(self), memo))
        return layer

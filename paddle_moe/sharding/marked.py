"""A layer whose copies keep their parameters' marks."""

import copy
from typing import Any

from paddle import nn


class MarkedLayer(nn.Layer):
    """Paddle's copy of a parameter drops the attributes that it does not know."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        for parameter in self.parameters():
            twin = memo[id(parameter)] = copy.deepcopy(parameter, memo)
            for name in vars(parameter).keys() - vars(twin).keys() - {"main_grad"}:
                setattr(twin, name, getattr(parameter, name))
        layer: Any = object.__new__(type(self))
        memo[id(self)] = layer
        vars(layer).update(copy.deepcopy(vars(self), memo))
        return layer

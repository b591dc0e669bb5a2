"""Keeps gradients where Paddle's reducers find them. Two kinds escape those without a sign.

- A weight that is used transposed gets a strided gradient. DataParallel, and fleet's sum of tied
  weights, reduce a copy of that.
- After `clear_grad`, backward makes a new gradient. Fleet's `split_param` and `tensor_fusion` go
  on reducing the zeros in their flat buffers, unless there is a `main_grad`.
"""

from collections.abc import Callable, Iterable

import paddle
from paddle import Tensor

from paddle_moe._by_parameter import ByParameter
from paddle_moe._paddle.fleet import fleet_keeps_gradients_in_buffers
from paddle_moe._paddle.tensors import (
    add_new_gradients_in_place,
    own_gradient,
    pack_new_gradients,
    shares_memory,
)

_Hook = Callable[[Tensor], None]
_hooks: ByParameter[set[_Hook]] = ByParameter()


def keep_gradients_in_reach(parameters: Iterable[Tensor]) -> None:
    if paddle.distributed.get_world_size() == 1 or not paddle.in_dynamic_mode():
        return
    has_buffers = fleet_keeps_gradients_in_buffers()
    for each in parameters:
        if not isinstance(each, Tensor) or each.is_dist() or each.stop_gradient:
            continue
        if each.ndim > 1:
            _add_once(each, pack_new_gradients)
        if has_buffers and not hasattr(each, "main_grad"):
            _add_once(each, add_new_gradients_in_place)


def _add_once(parameter: Tensor, add_hook: _Hook) -> None:
    if add_hook not in (added := _hooks.get(parameter) or set()):
        _hooks.put(parameter, added | {add_hook})
        add_hook(parameter)


def has_left_its_buffer(parameter: Tensor, its_slice: Tensor) -> bool:
    own, stepped = map(own_gradient, (parameter, its_slice))
    return own is not None and stepped is not None and not shares_memory(own, stepped)

"""Joins the experts' Triton kernels to Paddle's autograd, up to a gradient of a gradient."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid

from paddle_moe import ops
from paddle_moe._paddle import callers
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import cast, contiguous, dtype_name, widened
from paddle_moe.kernels import launch
from paddle_moe.moe.dispatch import TokenPermutation, by_expert, count_per_expert
from paddle_moe.moe.mlp import ACTIVATIONS


def run(
    given: Mapping[str, Tensor | None], chosen: Tensor, activation: str, gated: bool, **options: Any
) -> Tensor:
    """Runs the kernels on their `Inputs`, which are given by name. `options` go to `Passes`."""
    from paddle_moe.kernels import experts as kernels

    dtype = dtype_name(given["tokens"])
    kind = (dtype, activation, gated, given["b1"] is not None)
    compare = partial(kernels.comparison, *kind)
    launch.check_once(f"the experts {kind}", compare, kernels.TOLERANCES[dtype])

    tensors = {name: each for name, each in given.items() if each is not None}
    frozen = {name: each for name, each in tensors.items() if each.stop_gradient}
    trained = {name: each for name, each in tensors.items() if name not in frozen}
    passes = kernels.Passes(activation, gated, tuple(trained), **options)
    mixed, kept = passes.forward(_kernel_inputs(tensors), chosen := contiguous(chosen))
    if not trained or not paddle.is_grad_enabled():
        return mixed
    kept, backward = [*frozen.values(), chosen, *kept], _Backward(passes, tuple(frozen))
    return ops.with_backward(mixed, list(trained.values()), kept, backward)


def _kernel_inputs(tensors: Mapping[str, Tensor]) -> Any:
    """Copies a tensor that is strided, or starts at an odd place in a flat buffer."""
    from paddle_moe.kernels.experts import Inputs

    dense = {name: contiguous(each) for name, each in tensors.items()}
    odd = {n: e.detach().clone() for n, e in dense.items() if e.data_ptr() % launch.ALIGNMENT}
    return Inputs(**dense | odd)


class _Backward(NamedTuple):
    """Gives the gradients of the kernels' result, as `ops.with_backward` asks for them."""

    passes: Any
    frozen: tuple[str, ...]

    def first(self, trained: list[Tensor], kept: list[Tensor], of: list[Tensor]) -> list[Tensor]:
        tensors, (_, *own) = self._named(trained, kept, of), kept[len(self.frozen) :]
        of_mixed = contiguous(tensors.pop("of"))
        return self.passes.backward(_kernel_inputs(tensors), of_mixed, *own)

    def second(
        self, trained: list[Tensor], kept: list[Tensor], of: list[Tensor], of_gradients: list[Any]
    ) -> list[Tensor]:
        """Runs in Paddle's operators, in float32.

        The gradients' dot product with `of_gradients` is also that of `of` with the result's
        derivative in that direction. So one ordinary backward gives all that is asked for.
        """
        if callers.is_creating_graph():  # for which Paddle would record nothing here, in silence
            raise NotImplementedError(
                "The experts' kernels have no third derivative. Pass create_graph=True to the "
                "first paddle.grad only, or run the layer in float32."
            )
        given = self._named(trained, kept, of)
        directions = dict(zip(self.passes.needed, of_gradients, strict=True))
        with paddle.set_grad_enabled(True), without_auto_cast():
            at = {name: widened(each).detach() for name, each in given.items()}
            along = {name: paddle.zeros_like(each) for name, each in at.items()}
            along |= {name: widened(e).detach() for name, e in directions.items() if e is not None}
            if "b2" in along:  # of which each shard adds its share
                along["b2"] = along["b2"] / self.passes.shards
            for name in (names := [*directions, "of"]):
                at[name].stop_gradient = False
            derivative = _derivative(self.passes, at, along, kept[len(self.frozen)])
            (derivative * at["of"]).sum().backward()
        return [cast(at[name].grad, given[name].dtype) for name in names]

    def _named(self, trained: list[Tensor], kept: list[Tensor], of: list[Any]) -> dict[str, Tensor]:
        """The result's gradient is None if a `PyLayer` has given it none."""
        named = dict(zip(self.passes.needed + self.frozen, trained + kept, strict=False))
        return named | {"of": paddle.zeros_like(named["tokens"]) if of[0] is None else of[0]}


def _gated_slope(x: Tensor, argument: Tensor, slope_of_argument: Tensor | float) -> Tensor:
    """The slope of `x * sigmoid(argument)`."""
    return sigmoid(argument) * (1 + x * sigmoid(-argument) * slope_of_argument)


_C = (8 / math.pi) ** 0.5  # (1 + tanh(y)) / 2 is sigmoid(2 y)
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: _gated_slope(x, x, 1.0),
    "gelu": lambda x: (1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / math.tau**0.5,
    "gelu_new": lambda x: _gated_slope(x, _C * (x + 0.044715 * x**3), _C * (1 + 0.134145 * x * x)),
    "relu": lambda x: (x > 0).astype(x.dtype),
}


def _derivative(
    passes: Any, at: dict[str, Tensor], along: dict[str, Tensor], chosen: Tensor
) -> Tensor:
    """The derivative of the experts' result at these inputs, in the direction `along`."""
    order = TokenPermutation(chosen)
    counts = ops.download_counts(count_per_expert(chosen, at["w1"].shape[0]))

    def project(rows: Tensor, change: Tensor, weight: str, bias: str) -> tuple[Tensor, Tensor]:
        value, own = (by_expert(rows, counts, each[weight], each.get(bias)) for each in (at, along))
        return value, own + by_expert(change, counts, at[weight])

    wide = project(order.spread(at["tokens"]), order.spread(along["tokens"]), "w1", "b1")
    (gate, *up), (of_gate, *of_up) = (each.split(1 + passes.gated, 1) for each in wide)
    inner, change = ACTIVATIONS[passes.activation](gate), _SLOPES[passes.activation](gate) * of_gate
    if passes.gated:
        inner, change = inner * up[0], change * up[0] + inner * of_up[0]
    results, change = project(inner, change, "w2", "b2")
    return order.mix(change, at["weights"]) + order.mix(results, along["weights"])

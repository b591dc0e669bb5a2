"""The experts' two matmuls, with their gradients, over blocks of rows that each have one expert.

A block is gathered just before its matmul, and its result is added to its rows just after, while
both are in the cache. Neither is kept, and each gradient of a weight goes straight into its stack.
No row comes twice in a block, so even a GPU's atomic adds give the same bits on every run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import _paddle
from paddle_moe._paddle import cast, row_view, widened


class Blocks(NamedTuple):
    experts: list[int]  # those with any rows
    sources: list[Tensor]  # for each of them, which rows
    rows: int


def project_up(rows: Tensor, weight: Tensor, bias: Tensor | None, blocks: Blocks) -> list[Tensor]:
    """Each block's rows times its expert's weight, plus its bias."""
    results = _Up.apply(blocks, rows, weight, *() if bias is None else (bias,))
    return [results] if isinstance(results, Tensor) else list(results)


def project_down(inner: Sequence[Tensor], weight: Tensor, blocks: Blocks, dtype: Any) -> Tensor:
    """For each row, the sum over the blocks that have it of its part times the expert's weight."""
    return _Down.apply(blocks, dtype, *inner, weight)


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Forward has settled the types."""

    def call(ctx: Any, *gradients: Tensor) -> Any:
        with paddle.amp.auto_cast(enable=False):
            return function(ctx, *gradients)

    return call


class _Up(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, blocks: Blocks, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows, weight, *biases = _remember(ctx, blocks, inputs)
        results = []
        for expert, sources in zip(blocks.experts, blocks.sources, strict=True):
            result = paddle.matmul(paddle.gather(rows, sources), row_view(weight, expert))
            for bias in biases:
                result = result + cast(row_view(bias, expert), result.dtype)
            results.append(result)
        return tuple(results)

    @staticmethod
    @_without_autocast
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        blocks, (rows, weight, *biases) = ctx.blocks, ctx.saved_tensor()
        of_rows = _Sum(blocks.rows, rows.shape[1], rows.dtype) if ctx.wanted[0] else None
        stacks = _Stacks([weight, *biases], ctx.wanted[1:], blocks)
        for expert, sources, gradient in zip(*blocks[:2], gradients, strict=True):
            if stacks.wants_weight:
                block = cast(paddle.gather(rows, sources), gradient.dtype)
                stacks.put(0, expert, paddle.matmul(block, gradient, transpose_x=True))
            if stacks.wants_bias:
                stacks.put(1, expert, widened(gradient).sum(0))
            if of_rows is not None:
                own = cast(row_view(weight, expert), gradient.dtype)
                of_rows.add(sources, paddle.matmul(gradient, own, transpose_y=True))
        return None if of_rows is None else of_rows.total(), *stacks.gradients


class _Down(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, blocks: Blocks, dtype: Any, *inputs: Tensor) -> Tensor:
        *inner, weight = _remember(ctx, blocks, inputs)
        mixed = _Sum(blocks.rows, weight.shape[2], dtype)
        for expert, sources, block in zip(*blocks[:2], inner, strict=True):
            mixed.add(sources, paddle.matmul(block, row_view(weight, expert)))
        return mixed.total()

    @staticmethod
    @_without_autocast
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor | None, ...]:
        blocks, (*inner, weight) = ctx.blocks, ctx.saved_tensor()
        stacks, whole = _Stacks([weight], ctx.wanted[-1:], blocks), cast(whole, inner[0].dtype)
        of_inner: list[Tensor | None] = [None] * len(inner)
        for index, (expert, sources) in enumerate(zip(*blocks[:2], strict=True)):
            gradient = paddle.gather(whole, sources)
            if stacks.wants_weight:
                stacks.put(0, expert, paddle.matmul(inner[index], gradient, transpose_x=True))
            if ctx.wanted[index]:
                own = cast(row_view(weight, expert), whole.dtype)
                of_inner[index] = paddle.matmul(gradient, own, transpose_y=True)
        return *of_inner, *stacks.gradients


def _remember(ctx: Any, blocks: Blocks, inputs: Sequence[Tensor]) -> list[Tensor]:
    ctx.blocks, ctx.wanted = blocks, [not each.stop_gradient for each in inputs]
    packed = [_paddle.packed(each) for each in inputs]
    ctx.save_for_backward(*packed)
    return packed


class _Sum:
    """In float32 at least."""

    def __init__(self, rows: int, width: int, dtype: Any) -> None:
        self._dtype = dtype
        self._sum = paddle.zeros([rows, width], "float32" if dtype in _paddle.HALF_TYPES else dtype)

    def add(self, rows: Tensor, values: Tensor) -> None:
        self._sum.index_add_(rows, 0, cast(values, self._sum.dtype))

    def total(self) -> Tensor:
        return cast(self._sum, self._dtype)


class _Stacks:
    """The gradients of a weight and perhaps a bias. An idle expert's are zeros."""

    def __init__(self, stacks: list[Tensor], wanted: list[bool], blocks: Blocks) -> None:
        self.wants_weight, self.wants_bias = wanted[0], any(wanted[1:])
        has_idle = len(blocks.experts) < stacks[0].shape[0]
        self.gradients: list[Tensor | None] = [None] * len(stacks)
        for index in (index for index, is_wanted in enumerate(wanted) if is_wanted):
            made = self.gradients[index] = _paddle.uninitialised_like(stacks[index])
            if has_idle:
                made.zero_()

    def put(self, index: int, expert: int, values: Tensor) -> None:
        stack: Any = self.gradients[index]
        row_view(stack, expert).copy_(cast(values, stack.dtype), False)

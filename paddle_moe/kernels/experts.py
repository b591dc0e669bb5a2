"""Runs stacked experts on tensor cores, forward and backward, with no wait for the device.

A token has a copy for each chosen expert. The copies become rows, sorted by expert, and each
expert's rows are padded with zeros to whole tiles. A tile then has one expert, so the matmuls need
no masks, and the host needs only an upper bound on the rows. No sum uses atomics, so a result has
the same bits on every run. `of_x` is the gradient of `x`.

Of Paddle's operators this uses only `empty`, and it records no gradient.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
import triton
import triton.language as tl
from paddle import Tensor

from paddle_moe.kernels import launch
from paddle_moe.kernels.launch import allocate, descriptor

TILE, COLUMNS, DEPTH = 128, 256, 64  # a matmul's block of the result, and its step along the sum
ROWS = 4  # that a block of a row kernel takes
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}  # of `comparison`: a few roundings


@triton.jit
def _count(chosen: tl.tensor, counts: tl.tensor, copies: int, BLOCK: tl.constexpr) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, copies, BLOCK):
        at = first + tl.arange(0, BLOCK)
        count += tl.sum((tl.load(chosen + at, at < copies, other=-1) == expert).to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _place(
    chosen: tl.tensor, counts: tl.tensor, starts: tl.tensor, copy_of_row: tl.tensor,
    row_of_copy: tl.tensor, expert_of_tile: tl.tensor, copies: int, real_copies: int,
    EXPERTS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of padding, or of a filler, has the copy -1."""
    expert, earlier = tl.program_id(0), tl.arange(0, EXPERTS)
    start = tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, other=0), TILE)) * TILE
    row = start
    for first in range(0, copies, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + at, at < copies, other=-1) == expert
        rows = row + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(copy_of_row + rows, tl.where(at < real_copies, at, -1), is_own)
        tl.store(row_of_copy + at, rows, is_own)
        row += tl.sum(is_own.to(tl.int32))
    end = tl.cdiv(row, TILE) * TILE
    if TILE > 1:
        padding = row + tl.arange(0, TILE)
        tl.store(copy_of_row + padding, -1, padding < end)
        for tile in range(start // TILE, end // TILE):
            tl.store(expert_of_tile + tile, expert)
    tl.store(starts + expert + 1, end)
    if expert == 0:
        tl.store(starts, 0)


@triton.jit
def _spread(
    tokens: tl.tensor, rows: tl.tensor, copy_of_row: tl.tensor, starts: tl.tensor, experts: int,
    top_k: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    end = tl.load(starts + experts)
    if tl.program_id(0) * ROWS < end:
        row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        copy = tl.load(copy_of_row + row, row < end, other=-1).to(tl.int64)
        for first in range(0, WIDTH, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            fits = at < WIDTH
            values = tl.load(tokens + copy // top_k * WIDTH + at, (copy >= 0) & fits, other=0)
            tl.store(rows + row * WIDTH + at, values, (row < end) & fits)


@triton.jit
def _combine(
    rows: tl.tensor, tokens: tl.tensor, row_of_copy: tl.tensor, weights: tl.tensor,
    bias: tl.tensor, expert_of_tile: tl.tensor, bias_share: float, TOP_K: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The routing weight and the second bias go in here, where they cost no further rounding."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        row = tl.load(row_of_copy + token * TOP_K + slot).to(tl.int64)
        values = tl.load(rows + row * WIDTH + at, at < WIDTH).to(tl.float32)
        if bias is not None:
            own_bias = bias + tl.load(expert_of_tile + row // TILE) * WIDTH
            values += bias_share * tl.load(own_bias + at, at < WIDTH).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * TOP_K + slot).to(tl.float32)
        total += values
    tl.store(tokens + token * WIDTH + at, total, at < WIDTH)


@triton.jit
def _value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> "tl.tuple":
    """Each activation is `x * share`, for a share from 0 to 1."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share + x * share * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_new":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = share + x * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        tl.static_assert(ACTIVATION == "relu")
        share = (x > 0).to(tl.float32)
        slope = share
    return x * share, slope


@triton.jit
def _activate(
    wide: tl.tensor, b1: tl.tensor, inner: tl.tensor, weights: tl.tensor, of_inner: tl.tensor,
    of_results: tl.tensor, b2: tl.tensor, of_wide: tl.tensor, of_weights: tl.tensor,
    starts: tl.tensor, copy_of_row: tl.tensor, expert_of_tile: tl.tensor, experts: int,
    b2_share: float, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Backward applies the routing weight in here, so that it need not keep the results."""
    if tl.program_id(0) * ROWS < tl.load(starts + experts):
        rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        copy, row, weight = tl.load(copy_of_row + rows), rows[:, None], 1.0
        expert = tl.load(expert_of_tile + tl.program_id(0) * ROWS // TILE)
        if of_inner is not None:
            weight = tl.load(weights + copy, copy >= 0, other=0).to(tl.float32)[:, None]
        of_weight = tl.zeros([ROWS, BLOCK], tl.float32)
        for first in range(0, WIDTH, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            narrow, both, fits = row * WIDTH + at, row * PARTS * WIDTH + at, at < WIDTH
            gate, up = tl.load(wide + both, fits, other=0).to(tl.float32), 1.0
            if b1 is not None:
                own_bias = b1 + expert * PARTS * WIDTH + at
                gate += tl.load(own_bias, fits, other=0).to(tl.float32)
            if PARTS == 2:
                up = tl.load(wide + both + WIDTH, fits, other=0).to(tl.float32)
                if b1 is not None:
                    up += tl.load(own_bias + WIDTH, fits, other=0).to(tl.float32)
            value, slope = _value_and_slope(gate, ACTIVATION)
            if of_inner is not None:
                incoming = tl.load(of_inner + narrow, fits, other=0).to(tl.float32)
                of_weight += incoming * value * up
                incoming *= weight
                tl.store(of_wide + both, incoming * up * slope, fits)
                if PARTS == 2:
                    tl.store(of_wide + both + WIDTH, incoming * value, fits)
            tl.store(inner + narrow, weight * value * up, fits)
        if b2 is not None:
            for first in range(0, HIDDEN, BLOCK):
                at = first + tl.arange(0, BLOCK)[None, :]
                bias = tl.load(b2 + expert * HIDDEN + at, at < HIDDEN, other=0).to(tl.float32)
                of_result = tl.load(of_results + row * HIDDEN + at, at < HIDDEN, other=0)
                of_weight += b2_share * bias * of_result.to(tl.float32)
        if of_inner is not None:
            tl.store(of_weights + copy, tl.sum(of_weight, 1), copy >= 0)


@triton.jit
def _bias_gradients(
    of_rows: tl.tensor, weights: tl.tensor, of_bias: tl.tensor, starts: tl.tensor,
    copy_of_row: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    expert, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([TILE, BLOCK], tl.float32)
    for first in range(tl.load(starts + expert), tl.load(starts + expert + 1), TILE):
        row = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        values = tl.load(of_rows + row * WIDTH + at, at[None, :] < WIDTH, other=0).to(tl.float32)
        if weights is not None:
            copy = tl.load(copy_of_row + row)
            values *= tl.load(weights + copy, copy >= 0, other=0).to(tl.float32)
        total += values
    tl.store(of_bias + expert * WIDTH + at, tl.sum(total, 0), at < WIDTH)


@triton.jit
def _store_in_halves(
    target: tl.tensor_descriptor, index: int, row: int, column: int, total: tl.tensor,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Half a tile at a time takes half the shared memory, which buys one more stage."""
    left, right = total.to(target.dtype).reshape(M, 2, N // 2).permute(0, 2, 1).split()
    target.store([index, row, column], left.reshape(1, M, N // 2))
    target.store([index, row, column + N // 2], right.reshape(1, M, N // 2))


@triton.jit
def _rows_times_weights(
    rows: tl.tensor_descriptor, weights: tl.tensor_descriptor, results: tl.tensor_descriptor,
    expert_of_tile: tl.tensor, starts: tl.tensor, experts: int, DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (WIDTH + N - 1) // N
    works = tl.load(starts + experts) // M * across
    for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=True):
        tile, column = work // across, work % across * N
        expert = tl.load(expert_of_tile + tile)
        total = tl.zeros([M, N], tl.float32)
        for at in range(0, DEPTH, K):
            if TRANSPOSED:
                weight = weights.load([expert, column, at]).reshape(N, K).T
            else:
                weight = weights.load([expert, at, column]).reshape(K, N)
            total = tl.dot(rows.load([0, tile * M, at]).reshape(M, K), weight, total)
        _store_in_halves(results, 0, tile * M, column, total, M, N)


@triton.jit
def _weight_gradients(
    inputs: tl.tensor_descriptor, of_results: tl.tensor_descriptor,
    of_weights: tl.tensor_descriptor, starts: tl.tensor, experts: int, DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (WIDTH + N - 1) // N
    each: tl.constexpr = (DEPTH + M - 1) // M * across
    for work in tl.range(tl.program_id(0), experts * each, tl.num_programs(0), flatten=True):
        expert, row, column = work // each, work % each // across * M, work % across * N
        total = tl.zeros([M, N], tl.float32)
        for at in range(tl.load(starts + expert), tl.load(starts + expert + 1), K):
            left = inputs.load([0, at, row]).reshape(K, M).T
            total = tl.dot(left, of_results.load([0, at, column]).reshape(K, N), total)
        _store_in_halves(of_weights, expert, row, column, total, M, N)


def _like(tensor: Tensor) -> Tensor:
    return allocate(tensor.shape, tensor.dtype)


class Sorting(NamedTuple):
    """Holds the tables that say where each copy's row is, and moves rows by them."""

    starts: Tensor  # each expert's first row, and then the end of the last one's
    copy_of_row: Tensor
    row_of_copy: Tensor
    expert_of_tile: Tensor

    @classmethod
    def of(cls, chosen: Tensor, experts: int, tile: int = TILE, fillers: int = 0) -> "Sorting":
        """Sorts by `chosen`, the expert of each copy. The last `fillers` get rows of zeros."""
        copies = math.prod(chosen.shape)
        tiles = (copies + min(experts, copies) * (tile - 1)) // tile
        sizes = (experts, experts + 1, tiles * tile, copies, tiles)
        counts, *tables = (allocate([size], "int32") for size in sizes)
        launch.run(_count, (experts,), chosen, counts, copies, 8192, num_warps=16)
        numbers = (copies, copies - fillers, triton.next_power_of_2(experts), tile, 8192)
        launch.run(_place, (experts,), chosen, counts, *tables, *numbers, num_warps=16)
        return cls(*tables)

    @property
    def experts(self) -> int:
        return self.starts.shape[0] - 1

    def spread(self, tokens: Tensor, top_k: int) -> Tensor:
        """The sorted copies of the tokens."""
        count, width = self.copy_of_row.shape[0], tokens.shape[1]
        rows, block = allocate([count, width], tokens.dtype), _block(width, 1024)
        tables = (self.copy_of_row, self.starts, self.experts)
        grid = (triton.cdiv(count, ROWS),)
        launch.run(_spread, grid, tokens, rows, *tables, top_k, width, ROWS, block)
        return rows

    def combine(
        self,
        rows: Tensor,
        count: int,
        top_k: int,
        weights: Tensor | None = None,
        bias: Tensor | None = None,
        bias_share: float = 1.0,
    ) -> Tensor:
        """For each of `count` tokens, the sum of `weight * (row + bias_share * bias)`."""
        width = rows.shape[1]
        tokens, block = allocate([count, width], rows.dtype), _block(width, 1024)
        grid = (count, triton.cdiv(width, block))
        tensors = (rows, tokens, self.row_of_copy, weights, bias, self.expert_of_tile)
        launch.run(_combine, grid, *tensors, bias_share, top_k, width, TILE, block)
        return tokens

    def add_up(self, rows: Tensor, weights: Tensor | None, like: Tensor) -> Tensor:
        """For each expert, the weighted sum of its rows."""
        sums, width = _like(like), rows.shape[1]
        grid, tables = (self.experts, triton.cdiv(width, 64)), (self.starts, self.copy_of_row)
        launch.run(_bias_gradients, grid, rows, weights, sums, *tables, width, TILE, 64)
        return sums


def _block(width: int, most: int) -> int:
    return min(most, triton.next_power_of_2(width))


class Inputs(NamedTuple):
    """Holds the tensors that have gradients. All are contiguous, and the stacks 16-byte aligned."""

    tokens: Tensor  # [tokens, hidden]
    weights: Tensor  # [tokens, top_k], the router's, in any float type
    w1: Tensor  # [experts, hidden, inner], or with `[gate | up]` twice as wide
    w2: Tensor  # [experts, inner, hidden]
    b1: Tensor | None = None
    b2: Tensor | None = None


@dataclass(frozen=True)
class Passes:
    """Computes `sum(weight * (activation(token @ w1 + b1) @ w2 + b2))` over a token's experts.

    Attributes:
        activation: "silu", "gelu", "gelu_new" or "relu".
        gated: Whether the first projection gives `[gate | up]`.
        needed: The names of the `Inputs` whose gradients `backward` gives.
        mixes: If not, forward leaves it to its caller to apply the weights. Backward is the same.
        shards: How many ranks add up their results. Each then adds its share of `b2`.
        blocks: The matmuls' grid. By default there is one block for each multiprocessor.
    """

    activation: str
    gated: bool
    needed: tuple[str, ...]
    mixes: bool = True
    shards: int = 1
    blocks: int | None = None

    def forward(self, inputs: Inputs, chosen: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The result, and the tensors that `backward` takes after the result's gradient.

        Raises:
            ValueError: The tensors' shapes or types do not fit together.
        """
        self._check(inputs, chosen)
        sorting, (count, top_k) = Sorting.of(chosen, inputs.w1.shape[0]), chosen.shape
        wide = self._multiply(sorting, sorting.spread(inputs.tokens, top_k), inputs.w1)
        results = self._multiply(sorting, self._activate(sorting, wide, inputs)[0], inputs.w2)
        terms = (inputs.weights if self.mixes else None, inputs.b2, 1 / self.shards)
        return sorting.combine(results, count, top_k, *terms), [wide, *sorting]

    def backward(
        self, inputs: Inputs, of_mixed: Tensor, wide: Tensor, *tables: Tensor
    ) -> list[Tensor]:
        """The gradients that are `needed`, in that order."""
        sorting, (count, top_k), found = Sorting(*tables), inputs.weights.shape, {}
        of_results = sorting.spread(of_mixed, top_k)
        inner, of_wide, found["weights"] = self._activate(sorting, wide, inputs, of_results)
        if "w2" in self.needed:
            found["w2"] = self._gradient_of(inputs.w2, sorting, inner, of_results)
        if "b2" in self.needed:
            found["b2"] = sorting.add_up(of_results, inputs.weights, inputs.b2)
        del inner, of_results
        if "w1" in self.needed:
            found["w1"] = self._gradient_of(
                inputs.w1, sorting, sorting.spread(inputs.tokens, top_k), of_wide
            )
        if "b1" in self.needed:
            found["b1"] = sorting.add_up(of_wide, None, inputs.b1)
        if "tokens" in self.needed:
            of_rows = self._multiply(sorting, of_wide, inputs.w1, transposed=True)
            found["tokens"] = sorting.combine(of_rows, count, top_k)
        return [found[name] for name in self.needed]

    def _activate(
        self, sorting: Sorting, wide: Tensor, inputs: Inputs, of_results: Tensor | None = None
    ) -> list[Any]:
        """The activation. In backward it is weighted, and comes with two gradients."""
        count, (width, hidden) = wide.shape[0], inputs.w2.shape[1:]
        inner, in_backward = allocate([count, width], wide.dtype), [None] * 6
        if of_results is not None:
            of_inner = self._multiply(sorting, of_results, inputs.w2, transposed=True)
            in_backward = [inputs.weights, of_inner, of_results, inputs.b2]
            in_backward += [_like(wide), _like(inputs.weights)]
        tensors = (wide, inputs.b1, inner, *in_backward)
        tables = (sorting.starts, sorting.copy_of_row, sorting.expert_of_tile, sorting.experts)
        constants = (self.activation, 1 + self.gated, width, hidden, TILE, ROWS, 256)
        launch.run(_activate, (count // ROWS,), *tensors, *tables, 1 / self.shards, *constants)
        return [inner, *in_backward[-2:]]

    def _multiply(
        self, sorting: Sorting, rows: Tensor, weights: Tensor, transposed: bool = False
    ) -> Tensor:
        width = weights.shape[1 if transposed else 2]
        results = allocate([rows.shape[0], width], rows.dtype)
        blocks = (
            descriptor(rows, TILE, DEPTH),
            descriptor(weights, *((COLUMNS, DEPTH) if transposed else (DEPTH, COLUMNS))),
            descriptor(results, TILE, COLUMNS // 2),
        )
        numbers = (sorting.experts, rows.shape[1], width, transposed)
        tables = (sorting.expert_of_tile, sorting.starts)
        self._matmul(_rows_times_weights, weights, *blocks, *tables, *numbers)
        return results

    def _gradient_of(
        self, weights: Tensor, sorting: Sorting, inputs: Tensor, of_results: Tensor
    ) -> Tensor:
        gradient = _like(weights)
        blocks = (
            descriptor(inputs, DEPTH, TILE),
            descriptor(of_results, DEPTH, COLUMNS),
            descriptor(gradient, TILE, COLUMNS // 2),
        )
        self._matmul(_weight_gradients, weights, *blocks, sorting.starts, *weights.shape)
        return gradient

    def _matmul(self, kernel: Any, weights: Tensor, *arguments: object) -> None:
        # Four stages were faster on matrices of 6 MB and less, and three on Mixtral's, of 117 MB
        # and more. Nothing between was timed, so the line is drawn at the L2 cache's size.
        stages = 3 if 2 * math.prod(weights.shape[1:]) > 50e6 else 4
        grid = (self.blocks or launch.processors(),)
        launch.run(kernel, grid, *arguments, TILE, COLUMNS, DEPTH, num_stages=stages, num_warps=8)

    def _check(self, inputs: Inputs, chosen: Tensor) -> None:
        (count, top_k), (experts, inner, hidden) = chosen.shape, inputs.w2.shape
        wide = inner * (1 + self.gated)
        shapes = [[count, hidden], [count, top_k], [experts, hidden, wide], None]
        shapes += [[experts, wide], [experts, hidden]]
        for name, tensor, shape in zip(Inputs._fields, inputs, shapes, strict=True):
            if tensor is not None and shape and list(tensor.shape) != shape:
                raise ValueError(
                    f"{name} has the shape {list(tensor.shape)}, but chosen and w2 ask for {shape}."
                )
        types = {each.dtype for each in (inputs.tokens, inputs.w1, inputs.w2)}
        if types not in ({paddle.float16}, {paddle.bfloat16}):
            raise ValueError(f"tokens, w1 and w2 are {types}. Make all bf16, or all fp16.")


# The activations in NumPy. Paddle's own kernels are not used, as some builds have none for Hopper.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def comparison(dtype: str, activation: str, gated: bool, bias: bool) -> launch.Pairs:
    """Runs a small case with an idle expert, and pairs each result with NumPy's in float64."""
    random, wide = np.random.default_rng(0), 24 * (1 + gated)
    shapes = [(5, 72), (5, 2), (3, 72, wide), (3, 24, 72), (3, wide), (3, 72)][: 4 + 2 * bias]
    # Multiples of 1/8, so that bf16 and fp16 hold them and the first projection nearly so.
    of_mixed, *arrays = (random.integers(-3, 4, shape) / 8 for shape in [shapes[0], *shapes])
    chosen = np.array([[0, 2], [2, 0]])[[0, 1, 1, 0, 1]]

    def upload(values: Any) -> Tensor:
        bits = (values.astype("float32").view("uint32") >> 16).astype("uint16")
        return paddle.to_tensor(bits if dtype == "bfloat16" else values.astype(dtype))

    # With one block, a matmul's persistent loop goes round several times, as on large inputs.
    passes = Passes(activation, gated, Inputs._fields[: len(arrays)], blocks=1)
    mixed, kept = passes.forward(inputs := Inputs(*map(upload, arrays)), paddle.to_tensor(chosen))
    found = [mixed, *passes.backward(inputs, upload(of_mixed), *kept)]
    expected = _in_numpy(ACTIVATIONS[activation], gated, chosen, of_mixed, arrays)
    return zip(found, expected, strict=False)  # which ends before the biases' if there are none


def _in_numpy(
    activate: Callable[[Any], Any], gated: bool, chosen: Any, of_mixed: Any, arrays: Sequence[Any]
) -> Iterator[Any]:
    """The result, and then the gradient of each of the `Inputs`."""
    x, weights, w1, w2, *biases = arrays
    b1, b2 = [each[chosen] for each in biases] or (0, 0)
    picks = np.eye(len(w1))[chosen]
    wide = np.einsum("th,tkhi->tki", x, w1[chosen]) + b1
    gate, up = np.split(wide, 2, -1) if gated else (wide, 1)
    value, slope = activate(gate), (activate(gate) - activate(gate - 1e-7)) / 1e-7
    of_inner, shares = np.einsum("th,tkih->tki", of_mixed, w2[chosen]), weights[..., None]
    parts = [shares * of_inner * up * slope, shares * of_inner * value]
    of_wide = np.concatenate(parts[: 1 + gated], -1)
    yield np.einsum("tki,tkih->th", shares * value * up, w2[chosen]) + (shares * b2).sum(1)
    yield np.einsum("tki,tkhi->th", of_wide, w1[chosen])
    yield (of_inner * value * up).sum(-1) + (of_mixed[:, None] * b2).sum(-1)
    yield np.einsum("tke,th,tki->ehi", picks, x, of_wide)
    yield np.einsum("tke,tki,th->eih", picks, shares * value * up, of_mixed)
    yield np.einsum("tke,tki->ei", picks, of_wide)
    yield np.einsum("tke,tk,th->eh", picks, weights, of_mixed)

"""Defines the tensor-parallel layers. Each is made from a whole layer, which it does not change."""

import copy
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_moe import _checks
from paddle_moe._paddle.patches import keep_gradients_when_tracing
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import padding_id
from paddle_moe.comm import autograd, collectives
from paddle_moe.interop import data_parallel
from paddle_moe.layout import spec
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.sharding.embedding import (
    look_up,
    own_tokens,
    require_in_vocabulary,
    vocabulary_shard,
)
from paddle_moe.sharding.shards import PartsArgument, pair_bias, shard_parameter, split_parameter

IGNORED_LABEL = -100


class AttributeKeepingLayer(nn.Layer):
    """The base of our layers, whose deep copies keep their parameter attributes."""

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


def _matrix_of(layer: nn.Layer, layout: Layout) -> Tensor:
    require_layout(layout)
    weight = getattr(layer, "weight", None)
    if not isinstance(layer, nn.Layer) or not isinstance(weight, Tensor) or weight.ndim != 2:
        raise TypeError(f"Expected a layer with a 2-D weight, but got a {type(layer).__name__}.")
    return weight


def _axis_of(weight: Tensor, layout: Layout) -> str:
    """The axis that a linear layer is sharded over, whose ranks must have the same input."""
    if not spec.spec_of(weight).expert:
        return "tp"
    if layout.expert_tp > 1 and layout.grid.parts("expert_tp") != layout.grid.parts("tp"):
        raise ValueError(
            "A parallel linear layer in an expert needs the same tokens on all ranks of "
            f"expert_tp={layout.expert_tp}, but those are not the ranks of tp={layout.tp}. "
            "Use expert_tp=1, or the same ranks for both."
        )
    return "expert_tp"


class _ParallelLinear(AttributeKeepingLayer):
    """The base of the linear layers, which are sharded over `tp`, or in an expert `expert_tp`."""

    def __init__(self, linear: nn.Layer, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self._axis = _axis_of(_matrix_of(linear, layout), layout)

    @property
    def _group(self) -> collectives.Group:
        return self.layout.groups[self._axis]  # a group itself could not be deep-copied


class ColumnParallelLinear(_ParallelLinear):
    """Implements a column-parallel linear layer, with a replicated input and a sharded output.

    It is sharded over `tp`, or in an expert over `expert_tp`. Those ranks need the same tokens, so
    in an expert `expert_tp` must be 1 or have the ranks of `tp`.

    Args:
        linear: The whole layer.
        layout: The parallel layout.
        parts: How many equal fused projections it has, or their widths, as of Q, K and V. Each is
            sharded separately. By default it follows the weight's `declare_parts`.
        granularity: Each shard's width is a multiple of this: by default 32, or less where that
            does not fit.

    Raises:
        TypeError: The layer has no 2-D weight.
        ValueError: `parts` contradicts the declaration, or the width cannot be so divided.
    """

    def __init__(
        self,
        linear: nn.Layer,
        layout: Layout,
        *,
        parts: PartsArgument = None,
        granularity: int | None = None,
    ) -> None:
        super().__init__(linear, layout)
        weight, bias = linear.weight, getattr(linear, "bias", None)
        cut = partial(split_parameter, layout=layout, parts=parts, granularity=granularity)
        self.weight = cut(weight)
        if bias is not None:
            pair_bias(bias, self.weight)
        self.bias = None if bias is None else cut(bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(autograd.enter(x, self._group), self.weight, self.bias)


class RowParallelLinear(_ParallelLinear):
    """Implements a row-parallel linear layer, with a sharded input and a replicated output.

    It follows a `ColumnParallelLinear`, and is sharded over the same ranks. A call raises if the
    input's width does not fit this rank's shard.

    Args:
        linear: The whole layer.
        layout: The parallel layout.
        granularity: That of the `ColumnParallelLinear` before it. Pass 1 if that layer has heads,
            groups or unequal parts, which are sharded evenly. A policy needs no such argument if
            it lists this layer after that one, and its input is as wide as one of the parts.

    Raises:
        TypeError: The layer has no 2-D weight.
        ValueError: Its input width cannot be divided in that way.
    """

    def __init__(self, linear: nn.Layer, layout: Layout, *, granularity: int | None = None) -> None:
        super().__init__(linear, layout)
        self.weight = split_parameter(linear.weight, layout, axis=0, granularity=granularity)
        self.bias = getattr(linear, "bias", None)  # replicated, and added after the sum

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] not in (-1, self.weight.shape[0]):
            raise ValueError(
                f"The input is {x.shape[-1]} wide, but this rank's shard of "
                f"'{spec.spec_of(self.weight).name}' has {self.weight.shape[0]} rows. Give the "
                "RowParallelLinear the granularity of the layer before it, or granularity=1 if "
                "that has heads, groups or unequal parts."
            )
        total = autograd.add_up(paddle.matmul(x, self.weight), self._group)
        return total if self.bias is None else total + self.bias


class _VocabularyShard(AttributeKeepingLayer):
    """The base of layers sharded by vocabulary. Each rank gets as many rows, some as padding."""

    def __init__(self, vocab_size: int, layout: Layout) -> None:
        super().__init__()
        require_layout(layout)
        self.layout = layout
        self.vocab_size = _checks.integer("vocab_size", vocab_size)
        self.start, self.rows = own_tokens(self.vocab_size, layout)

    def _cut(self, whole: Tensor, axis: int = 0) -> Tensor:
        shard, padded = vocabulary_shard(whole.shape, axis, self.layout)
        local = shard_parameter(whole, shard, split=self.layout.tp > 1, padded_shape=padded)
        local.is_embedding = True
        return local

    def _locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank, or 0, and whether it has one."""
        is_here = paddle.logical_and(ids >= self.start, ids < self.start + self.rows)
        return paddle.where(is_here, ids - self.start, paddle.zeros_like(ids)), is_here


class VocabParallelEmbedding(_VocabularyShard):
    """Implements an embedding that is sharded by vocabulary over `tp`, with a replicated output.

    Args:
        embedding: The whole layer.
        layout: The parallel layout.

    Raises:
        TypeError: The layer has no 2-D weight.
    """

    def __init__(self, embedding: nn.Layer, layout: Layout) -> None:
        weight = _matrix_of(embedding, layout)
        super().__init__(weight.shape[0], layout)
        self.weight = self._cut(weight)
        padding = padding_id(embedding)
        self.padding_id = -1 if padding is None else padding % self.vocab_size

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"padding_idx": None if self.padding_id < 0 else self.padding_id}

    def forward(self, ids: Tensor) -> Tensor:
        require_in_vocabulary("The ids", ids, self.vocab_size)
        rows, is_here = self._locate(ids)
        keep = paddle.logical_and(is_here, ids != self.padding_id).astype(self.weight.dtype)
        own = look_up(rows, self.weight) * keep.unsqueeze(-1)
        return autograd.add_up(own, self.layout.tp_group)


class VocabParallelHead(_VocabularyShard):
    """Implements a language-model head that is sharded by vocabulary over `tp`.

    It returns this rank's logits, padding included. Pass them to `VocabParallelCrossEntropy`, or to
    `gather`.

    Args:
        head: A Linear, or a layer whose weight is `[vocabulary, hidden]`, tied or not.
        layout: The parallel layout.

    Raises:
        TypeError: The layer has no 2-D weight, or a bias that does not fit it.
    """

    def __init__(self, head: nn.Layer, layout: Layout) -> None:
        weight, bias = _matrix_of(head, layout), getattr(head, "bias", None)
        axis = 1 if isinstance(head, nn.Linear) else 0
        super().__init__(weight.shape[axis], layout)
        if bias is not None and list(bias.shape) != [self.vocab_size]:
            raise TypeError(
                f"The head's bias has the shape {list(bias.shape)}, and its weight "
                f"{list(weight.shape)}. Use a Linear, or a [vocabulary, hidden] weight."
            )
        self.vocabulary_axis, self.weight = axis, self._cut(weight, axis)
        if bias is not None:
            self.bias = self._cut(bias)

    def forward(self, x: Tensor) -> Tensor:
        x = autograd.enter(x, self.layout.tp_group)
        logits = paddle.matmul(x, self.weight, transpose_y=self.vocabulary_axis == 0)
        return logits + self.bias if hasattr(self, "bias") else logits

    def gather(self, logits: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, without padding, given this rank's."""
        return autograd.join_columns(logits, self.layout.tp_group)[..., : self.vocab_size]


class VocabParallelCrossEntropy(_VocabularyShard):
    """Computes each position's cross-entropy from the sharded logits of a `VocabParallelHead`.

    Call it with the logits and the labels. The loss is 0 where the label is -100.

    Args:
        vocab_size: The size of the whole vocabulary, without padding.
        layout: The parallel layout.
    """

    @without_auto_cast()
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        group, counted = self.layout.tp_group, labels != IGNORED_LABEL
        known = paddle.where(counted, labels, paddle.zeros_like(labels))
        require_in_vocabulary("The labels", known, self.vocab_size)
        if logits.shape[-1] != self.rows:
            raise ValueError(
                f"The logits are {logits.shape[-1]} wide, but this rank's shard is {self.rows}."
            )
        logits = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        if self.start + self.rows > self.vocab_size:
            is_padding = paddle.arange(self.start, self.start + self.rows) >= self.vocab_size
            logits = logits - is_padding.astype(logits.dtype) * 1e30
        largest = collectives.all_reduce(logits.detach().max(-1, keepdim=True), group, largest=True)
        shifted = logits - largest
        rows, is_here = self._locate(known)
        target = paddle.take_along_axis(shifted, rows.unsqueeze(-1), -1).squeeze(-1)
        own = paddle.stack([shifted.exp().sum(-1), target * is_here.astype(logits.dtype)])
        total, target = paddle.unstack(autograd.add_up(own, group))
        return (total.log() - target) * counted.astype(logits.dtype)


class ParallelDropout(nn.Layer):
    """Applies dropout with masks that match, or differ, across the tensor-parallel ranks.

    That holds however the ranks are seeded. It keeps no state beside Paddle's generator, so it is
    right under activation recomputation too.

    Args:
        dropout: The layer that it replaces.
        layout: The parallel layout.
        split: True for a sharded input, whose masks must differ across `tp`.

    Raises:
        ValueError: The layer has another axis or mode than the default.
    """

    def __init__(self, dropout: nn.Dropout, layout: Layout, *, split: bool = False) -> None:
        super().__init__()
        require_layout(layout)
        _checks.instance("dropout", dropout, nn.Dropout, "a paddle.nn.Dropout")
        if dropout.axis is not None or dropout.mode != "upscale_in_train":
            raise ValueError("Only a Dropout with the default axis and mode can be made parallel.")
        self.p, self.layout, self.split = dropout.p, layout, _checks.flag("split", split)

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        return {"p": self.p}

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        with without_auto_cast():
            keep = (paddle.rand(x.shape, "float32") >= self.p).astype("int32")
        if self.split:  # ranks that are seeded alike draw alike, so each starts elsewhere
            keep = paddle.roll(keep, self.layout.tp_rank * (int(keep.size) // self.layout.tp + 1))
        else:
            keep = collectives.broadcast(keep.astype("uint8"), self.layout.tp_group)
        return x * keep.astype(x.dtype) * (1 / (1 - self.p) if self.p < 1 else 0.0)

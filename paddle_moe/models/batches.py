"""Checks a model's input, finds its packed documents, and has the ranks agree on micro-batches."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe.comm import collectives, handshake
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.plan import PARTLY_FROZEN
from paddle_moe.sharding.embedding import require_below, require_in_vocabulary
from paddle_moe.sharding.layers import IGNORED_LABEL

_NEEDED, _OPTIONAL = {"input_ids", "labels"}, {"attention_mask", "position_ids"}
_BY_DP_RANK = "Ranks with the same layout.dp_rank need the same, on every stage and tp rank."


class TokenBatch:
    """Holds one checked batch of token ids, and its documents. It never waits for the device.

    A new document starts where `position_ids` do not increase, as when they restart at 0, or where
    the number in the mask changes. Padding, where the mask is 0, is skipped in both.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        padding_sees_itself: bool = False,
    ) -> None:
        _require("input_ids", input_ids, like=input_ids)
        if attention_mask is not None:
            _require("attention_mask", attention_mask, like=input_ids, integers=False)
        if labels is not None:
            _require("labels", labels, like=input_ids)
        if position_ids is not None:  # one row may serve every sequence
            is_shared = isinstance(position_ids, Tensor) and position_ids.shape[:1] == [1]
            _require("position_ids", position_ids, like=input_ids[:1] if is_shared else input_ids)
        self.ids, self.mask = input_ids, attention_mask
        self.positions = paddle.arange(input_ids.shape[1]).unsqueeze(0)
        self.ends: Tensor | None = None  # for each key, the first query that may not see it
        self.sees_any: Tensor | None = None  # false for padding that has no token before it
        self.targets: Tensor | None = None  # the label that each token predicts
        self._bias: Tensor | None = None
        self._latest: Tensor | None = None  # the last token so far that is not padding
        self._by_window: dict[int, TokenBatch] = {}
        with without_auto_cast():
            starts = None
            if attention_mask is not None or position_ids is not None:
                starts = self._find_documents(position_ids, padding_sees_itself)
            if labels is not None:
                own = labels.astype("int64")
                own = own if starts is None else _unless(starts, own, IGNORED_LABEL)
                self.targets = _next(own, IGNORED_LABEL)

    def within(self, window: int | None) -> "TokenBatch":
        """The batch as attention sees it, if a query sees only that many tokens, with itself."""
        if window is None or window >= self.ids.shape[1]:
            return self
        if window not in self._by_window:
            near = copy.copy(self)
            with without_auto_cast():
                places = paddle.arange(self.ids.shape[1]).unsqueeze(0).expand(self.ids.shape)
                ends = paddle.minimum(self.document_ends().astype("int64"), places + window)
                if self._latest is not None:  # padding with only padding in its window
                    near.sees_any = self._latest > (places - window).clip(min=-1)
                    ends = paddle.where(near.sees_any, ends, places + 1)
            near.ends = ends
            vars(near).update(_bias=None, _by_window={})
            self._by_window[window] = near
        return self._by_window[window]

    def document_ends(self) -> Tensor:
        """`ends` as flash attention takes them, also where each row is one document."""
        if self.ends is None:
            return paddle.full(self.ids.shape, self.ids.shape[1], "int32")
        return self.ends.astype("int32")

    def bias(self) -> Tensor:
        """The mask as a dense term for the scores, `[batch or 1, 1, queries, keys]`."""
        if self._bias is None:
            with without_auto_cast():
                queries = paddle.arange(self.ids.shape[1], dtype="int32").unsqueeze(1)
                ends = self.document_ends()[:1] if self.ends is None else self.document_ends()
                is_seen = queries < ends.unsqueeze([1, 2])
                self._bias = paddle.log(paddle.tril(is_seen.astype("float32")))
        return self._bias

    def places_and_ends(self) -> Tensor:
        """A number for each token, which its position and its document's end decide."""
        own = self.positions.astype("int64").expand(self.ids.shape)
        return (own if self.ends is None else own + 31 * self.ends).flatten()

    def _find_documents(self, given: Tensor | None, padding_sees_itself: bool) -> Tensor:
        """Returns which tokens start a document, other than their row's first."""
        shape, length = self.ids.shape, self.ids.shape[1]
        places = self.positions.expand(shape)
        numbers = (
            paddle.ones(shape, "float32") if self.mask is None else self.mask.astype("float32")
        )
        is_padding = numbers == 0
        latest = _running(paddle.cummax, _unless(is_padding, places, -1))
        previous = _next(latest.flip(1), -1).flip(1)
        before = previous.clip(min=0)
        starts = numbers != paddle.take_along_axis(numbers, before, 1)
        if given is not None:
            own = given.astype("int64").expand(shape)
            starts = starts | (own <= paddle.take_along_axis(own, before, 1))
        starts = starts & ~is_padding & (previous >= 0)
        first = _running(paddle.cummax, _unless(~starts, places, 0))
        self.positions = places - first if given is None else given
        following = _running(paddle.cummin, _unless(~starts, places, length).flip(1)).flip(1)
        # No row of the softmax may be empty, even where its result is then dropped.
        of_padding = places + (1 if padding_sees_itself else (latest < 0).astype("int64"))
        self.ends = paddle.where(is_padding, of_padding, _next(following, length))
        if self.mask is not None and not padding_sees_itself:
            self.sees_any, self._latest = latest >= 0, latest
        return starts


def _running(extreme: Callable[..., tuple[Tensor, Tensor]], values: Tensor) -> Tensor:
    return extreme(values, 1)[0]


def _unless(condition: Tensor, values: Tensor, otherwise: int) -> Tensor:
    return paddle.where(condition, paddle.full_like(values, otherwise), values)


def _next(values: Tensor, last: int) -> Tensor:
    """For each token, the value of the one after it."""
    end = paddle.full([values.shape[0], 1], last, values.dtype)
    return paddle.concat([values, end], 1)[:, 1:].contiguous()


def _require(name: str, tensor: Tensor, like: Tensor, integers: bool = True) -> None:
    _checks.instance(name, tensor, Tensor, "a paddle.Tensor")
    _checks.has_storage(name, tensor)
    if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape != like.shape:
        raise ValueError(
            f"{name} has the shape {list(tensor.shape)}. It must be [batch, length], not empty, "
            "and the same for ids, mask, positions and labels."
        )
    if integers and tensor.dtype not in (paddle.int32, paddle.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}. Use int64 or int32.")


class RankReport(NamedTuple):
    """Summarises a rank's micro-batches and settings, for the ranks to compare before a step."""

    has_failed: int = 0
    batches: int = 0
    shapes: int = 0  # a checksum
    settings: int = 0  # likewise
    moe_layers: int = 0
    z_layers: int = 0
    experts: int = 0
    tie: int = 0  # 1 for a tied weight that is trained, and 2 for a frozen one


def checksum(value: object) -> int:
    return crc32(repr(value).encode()) >> 1


def read_micro_batches(given: Any, make: Callable[..., TokenBatch]) -> list[TokenBatch]:
    batches = []
    for index, each in enumerate(_checks.sequence("batches", given, of="dicts, one a micro-batch")):
        _checks.instance(f"batches[{index}]", each, Mapping, "a dict")
        names = {str(name) for name, value in each.items() if value is not None}
        missing, unexpected = sorted(_NEEDED - names), sorted(names - _NEEDED - _OPTIONAL)
        if problems := _checks.listing(missing=missing, unexpected=unexpected):
            raise ValueError(
                f"batches[{index}] needs input_ids and labels, and may have attention_mask and "
                f"position_ids. {problems}"
            )
        batches.append(make(**{name: each[name] for name in names}))
    return batches


def filler_batch(make: Callable[..., TokenBatch]) -> TokenBatch:
    """A micro-batch of nothing but padding, for a rank that has fewer than others."""
    nothing = paddle.zeros([1, 1], "int64")
    return make(input_ids=nothing, attention_mask=nothing, labels=nothing)


def agree_on_batches(own: RankReport | Exception, layout: Layout | None) -> list[RankReport]:
    """Each stage's report, with the most batches that any rank has. It raises on all ranks."""
    failure = own if isinstance(own, Exception) else None
    words = np.array(RankReport(has_failed=1) if failure else own, np.int32)
    rows = words[None] if layout is None else handshake.all_gather(words)
    every = [RankReport(*row) for row in rows.tolist()]
    if failure is not None and layout is None:
        raise failure
    if layout is not None and any(each.has_failed for each in every):
        collectives.raise_together(failure, layout.world)
    if not (most := max(each.batches for each in every)):
        raise ValueError("batches is empty on every rank. Pass one micro-batch or more.")
    if layout is None:
        return every
    if len({each.tie for each in every} - {0}) > 1:
        raise ValueError(PARTLY_FROZEN)
    first_of_replica: dict[int, int] = {}
    for rank, (place, each) in enumerate(zip(layout.grid.places, every, strict=True)):
        if each.settings != every[0].settings:
            raise ValueError(
                f"Ranks 0 and {rank} differ in their call, its coefficients or the model's dtype. "
                "Make the same call on every rank."
            )
        if each.shapes != every[first := first_of_replica.setdefault(place.dp, rank)].shapes:
            raise ValueError(f"Ranks {first} and {rank} have different batches. {_BY_DP_RANK}")
    by_stage = {place.pp: each for place, each in zip(layout.grid.places, every, strict=True)}
    return [by_stage[stage]._replace(batches=most) for stage in range(layout.pp)]


@without_auto_cast()
def counted_tokens(batches: list[TokenBatch], vocab_size: int, layout: Layout | None) -> Tensor:
    """Counts the labelled tokens of all ranks, and checks ids and labels on all together."""
    ids = paddle.concat([each.ids.astype("int64").flatten() for each in batches])
    targets = paddle.concat(
        [each.targets.flatten() for each in batches if each.targets is not None]
    )
    is_counted = (targets != IGNORED_LABEL).astype("int64")
    labels, count = targets * is_counted, is_counted.sum().reshape([1])
    extremes = paddle.stack([-ids.min(), ids.max(), -labels.min(), labels.max()])
    if layout is not None and layout.world_size > 1:
        shapes = paddle.concat([each.places_and_ends() for each in batches])
        mark = ((ids + 31 * targets + 977 * shapes) * paddle.arange(1, ids.shape[0] + 1)).sum()
        marks = paddle.stack([mark, -mark])
        for group in (layout.tp_group, layout.pp_group):
            marks = collectives.all_reduce(marks, group, largest=True)
        extremes = paddle.concat([extremes, (marks.sum(keepdim=True) != 0).astype("int64")])
        extremes = collectives.all_reduce(extremes, layout.world, largest=True)
        count = collectives.all_reduce(count, layout.dp_group)
        require_below("The batches", extremes[4:], 1, lambda _: f"different tokens. {_BY_DP_RANK}")
    for name, at in (("ids", 0), ("labels", 2)):
        ends = paddle.stack([-extremes[at], extremes[at + 1]])
        require_in_vocabulary(f"The batches' {name}", ends, vocab_size)
    return count.sum()

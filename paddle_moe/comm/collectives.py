"""Provides collectives that give the same result on NCCL, on gloo, and on a group of one rank."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe import _shutdown, ops
from paddle_moe._paddle.runtime import HOST, own_gpu
from paddle_moe._paddle.tensors import HALF_TYPES, device_of, flat_view, on_device, uninitialised

__all__ = ["Group"]

_SHARED_ERRORS = {
    kind.__name__: kind
    for kind in (
        *(FileNotFoundError, FileExistsError, OSError, ImportError),
        *(TypeError, ValueError, NotImplementedError),
    )
}
# Past this many elements, gloo's sends and broadcasts beat its all-reduce and all-gather for ZeRO.
_LARGE_ON_GLOO = 1 << 18
_SECONDS_BETWEEN_SIGNS = 2  # gloo gives up on a rank after 30


announce: list[Callable[[], None]] = []  # called before each collective that a layer may make


def is_gloo(group: Group) -> bool:
    return group.backend.lower() == "gloo"


def wire_device(group: Group) -> int:
    """The device for a message. Offloaded tensors are elsewhere, as a GPU's on gloo."""
    is_on_host = is_gloo(group) or not paddle.is_compiled_with_cuda()
    return HOST if is_on_host else own_gpu()


def _message(tensor: Tensor, group: Group) -> Tensor:
    for listener in announce:
        listener()
    # gloo adds bf16 and fp16 as if they were integers.
    widen = tensor.dtype in HALF_TYPES and is_gloo(group)
    message = tensor.astype("float32") if widen else tensor.contiguous()
    return on_device(message, wire_device(group))


def _received(message: Tensor, like: Tensor) -> Tensor:
    message = on_device(message, device_of(like))
    return message if message.dtype == like.dtype else message.astype(like.dtype)


def all_reduce(tensor: Tensor, group: Group, *, largest: bool = False) -> Tensor:
    """The sum or maximum over the group. Use the result: `tensor` may or may not be overwritten."""
    if group.nranks == 1 or 0 in tensor.shape:
        return tensor
    message = _message(tensor, group)
    dist.all_reduce(message, op=dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group=group)
    return _received(message, tensor)


def all_gather(tensor: Tensor, group: Group) -> list[Tensor]:
    """Every rank's tensor, all of one shape, in order of rank."""
    if group.nranks == 1 or 0 in tensor.shape:
        return [tensor] * group.nranks
    pieces: list[Tensor] = []
    dist.all_gather(pieces, _message(tensor, group), group=group)
    return [_received(piece, tensor) for piece in pieces]


def all_gather_flat(own: Tensor, group: Group) -> Tensor:
    """Every rank's one-dimensional tensor, end to end. It must lie on the `wire_device`."""
    whole = uninitialised(own.shape[0] * group.nranks, own.dtype, wire_device(group))
    dist.stream.all_gather(whole, own, group=group)
    return whole


def part_of(flat: Tensor, index: int, parts: int) -> Tensor:
    size = flat.shape[0]
    return flat_view(flat, range(index * size // parts, (index + 1) * size // parts))


def reduce_scatter(flat: Tensor, group: Group, factor: float) -> Tensor:
    """Makes this rank's part its sum times a factor, and returns it. Other parts may be lost."""
    own = part_of(flat, group.rank, group.nranks)
    if _goes_in_pairs(flat, group):
        _reduce_scatter_in_pairs(flat, group, factor)
    elif is_gloo(group):  # which reduces to one rank no faster than to all
        ops.copy_scale_add(part_of(all_reduce(flat, group), group.rank, group.nranks), own, factor)
    else:
        reduce_scatter_into(own, flat, group, factor)
    return own


def reduce_scatter_into(own: Tensor, flat: Tensor, group: Group, factor: float) -> None:
    """Writes this rank's part of the sum into `own`, and nothing else. It needs NCCL."""
    total = on_device(own, wire_device(group))
    dist.stream.reduce_scatter(total, _message(flat, group), group=group)
    ops.copy_scale_add(_received(total, own), own, factor)


def _goes_in_pairs(flat: Tensor, group: Group) -> bool:
    """Whether to send in pairs. gloo matches calls by counting, so all need a partner a round."""
    count, is_on_host = group.nranks, device_of(flat) == HOST
    has_partners = count > 1 and count & (count - 1) == 0 and is_gloo(group)
    return has_partners and is_on_host and flat.shape[0] > _LARGE_ON_GLOO


def _reduce_scatter_in_pairs(flat: Tensor, group: Group, factor: float) -> None:
    """A reduce-scatter made of sends, in pieces that stay in the cache."""
    parts = [part_of(flat, index, group.nranks) for index in range(group.nranks)]
    pieces = -(-parts[-1].shape[0] // (8 * _LARGE_ON_GLOO))
    inbox = uninitialised(parts[-1].shape[0] // pieces + 1, flat.dtype, HOST)
    for piece in range(pieces):
        own = part_of(parts[group.rank], piece, pieces)
        theirs = flat_view(inbox, range(own.shape[0]))
        for partner in (group.rank ^ distance for distance in range(1, group.nranks)):
            calls = [(dist.send, part_of(parts[partner], piece, pieces)), (dist.recv, theirs)]
            for call, tensor in calls if group.rank < partner else reversed(calls):
                call(tensor, group.ranks[partner], group=group)
            ops.copy_scale_add(theirs, own, adds=True)
        ops.copy_scale_add(own, own, factor)


def fill_in_parts(flat: Tensor, group: Group) -> Tensor:
    """Gathers every rank's own part of `flat`. Use the result, which may be another tensor."""
    message = on_device(flat, wire_device(group))
    if is_gloo(group) and flat.shape[0] > _LARGE_ON_GLOO:
        for index, rank in enumerate(group.ranks):
            dist.broadcast(part_of(message, index, group.nranks), src=rank, group=group)
    elif is_gloo(group):
        message = all_gather_flat(part_of(message, group.rank, group.nranks), group)
    else:
        dist.stream.all_gather(message, part_of(message, group.rank, group.nranks), group=group)
    return _received(message, flat)


def all_gather_bytes(data: bytes, group: Group) -> list[bytes]:
    if group.nranks == 1:
        return [data]
    lengths = [int(each.item()) for each in all_gather(paddle.to_tensor([len(data)]), group)]
    words = np.frombuffer(data.ljust((max(lengths) // 4 + 1) * 4), dtype=np.int32)
    pieces = all_gather(paddle.to_tensor(words), group)
    return [piece.numpy().tobytes()[:length] for piece, length in zip(pieces, lengths, strict=True)]


def all_gather_json(value: Any, group: Group) -> list[Any]:
    return list(map(json.loads, all_gather_bytes(json.dumps(value).encode(), group)))


def all_gather_distinct(value: Any, group: Group) -> list[tuple[list[int], Any]]:
    """Each distinct value once, after the ranks that have it. For what many have alike."""
    text, me = json.dumps(value).encode(), group.ranks[max(group.rank, 0)]
    ranks_by_digest: dict[bytes, list[int]] = {}
    own = json.dumps([len(text), sha256(text).hexdigest()[:32]]).encode()
    for rank, digest in zip(group.ranks, all_gather_bytes(own, group), strict=True):
        ranks_by_digest.setdefault(digest, []).append(rank)
    sets = list(ranks_by_digest.values())
    if len(sets) == 1:
        return [(sets[0], json.loads(text))]
    # A sum with zeros, so that no rank receives more than the distinct values.
    ends = list(accumulate(-(-json.loads(each)[0] // 4) for each in ranks_by_digest))
    words, spans = np.zeros(ends[-1], np.int32), list(pairwise([0, *ends]))
    for ranks, (start, stop) in zip(sets, spans, strict=True):
        if ranks[0] == me:
            words[start:stop] = np.frombuffer(text.ljust(4 * (stop - start)), np.int32)
    words = all_reduce(paddle.to_tensor(words), group).numpy()
    return [(r, json.loads(words[a:b].tobytes())) for r, (a, b) in zip(sets, spans, strict=True)]


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """A context in which an error on any rank is raised on all, so that none is left waiting.

    The body itself must not communicate.
    """
    try:
        yield
    except Exception as error:
        all_gather_json(packed_error(error), group)
        raise
    for failure in filter(None, all_gather_json(None, group)):
        raise unpacked_error(*failure)


def packed_error(error: BaseException) -> tuple[str, str]:
    kind = next((k for k in _SHARED_ERRORS.values() if isinstance(error, k)), RuntimeError)
    return kind.__name__, f"On rank {dist.get_rank()}: {str(error) or type(error).__name__}"


def unpacked_error(kind: str, text: str) -> Exception:
    return _SHARED_ERRORS.get(kind, RuntimeError)(text)


def raise_together(error: Exception | None, group: Group) -> None:
    """Raises on every rank if any has an error."""
    with failing_together(group):
        if error is not None:
            raise error


@contextmanager
def patiently(group: Group) -> Iterator[None]:
    """A `failing_together` for a body that may take long. A rank that dies is still noticed."""
    if group.nranks == 1 or not is_gloo(group):
        with failing_together(group):
            yield
        return

    def anyone_is_busy(own: Tensor) -> bool:
        dist.all_reduce(own, op=dist.ReduceOp.MAX, group=group)
        return bool(own.item())

    def flag(value: int) -> Tensor:
        return paddle.to_tensor([value], "int32", paddle.CPUPlace())

    def give_signs_of_life(busy: Tensor) -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            anyone_is_busy(busy)

    def wait_for_the_others() -> None:
        while anyone_is_busy(flag(0)):
            pass

    done = threading.Event()
    with failing_together(group), ExitStack() as after:
        after.callback(wait_for_the_others)
        after.enter_context(_shutdown.beside(partial(give_signs_of_life, flag(1))))
        after.callback(done.set)
        yield


def broadcast(tensor: Tensor, group: Group, source: int | None = None) -> Tensor:
    """The first rank's tensor, or `source`'s. Use the result: `tensor` may be overwritten."""
    if group.nranks == 1 or 0 in tensor.shape:
        return tensor
    message = _message(tensor, group)
    dist.broadcast(message, src=group.ranks[0] if source is None else source, group=group)
    return _received(message, tensor)


def padded(rows: Tensor, count: int) -> Tensor:
    """The tensor with rows of zeros, up to that count."""
    if (missing := count - rows.shape[0]) <= 0:
        return rows
    return paddle.concat([rows, paddle.zeros([missing, *rows.shape[1:]], rows.dtype)])


def all_gather_rows(rows: Tensor, sizes: Sequence[int], group: Group) -> list[Tensor]:
    """Every rank's rows, where rank r has `sizes[r]` of them, and none has 0."""
    rows = padded(rows, max(sizes))
    return [piece[:size] for piece, size in zip(all_gather(rows, group), sizes, strict=True)]


def all_to_all(rows: Tensor, sizes: NDArray[np.int64], group: Group) -> Tensor:
    """Rank a's next `sizes[a, b]` rows go to rank b. No size may be 0."""
    me = group.rank
    if is_gloo(group):  # which has no all-to-all, so every rank gets everything and picks
        everything = all_gather_rows(rows, sizes.sum(1).tolist(), group)
        bounds = zip(sizes[:, :me].sum(1).tolist(), sizes[:, : me + 1].sum(1).tolist(), strict=True)
        return paddle.concat(
            [theirs[a:b] for theirs, (a, b) in zip(everything, bounds, strict=True)]
        )
    received = paddle.empty([int(sizes[:, me].sum()), *rows.shape[1:]], rows.dtype)
    # By keyword: Paddle 3 swapped the first two.
    dist.alltoall_single(
        in_tensor=_message(rows, group),
        out_tensor=received,
        in_split_sizes=sizes[me].tolist(),
        out_split_sizes=sizes[:, me].tolist(),
        group=group,
    )
    return received

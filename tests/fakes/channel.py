"""The calls of one NCCL communicator, with files in a shared folder for messages.

It is strict where a GPU would hang or race: ranks must make the same calls in the same order, a
result is written only when it is waited for, and an input must not change before that. Half types
are rounded after each addition, as in a ring.
"""

import copy
import ctypes
import functools
import pickle
import time
from collections import Counter, deque
from operator import itemgetter
from pathlib import Path

import ml_dtypes
import numpy as np
from paddle.base import core

SECONDS = 180  # after which a rank that has not come is taken to hang
_SUM = core.ReduceOp.SUM


def _memory(tensor):
    assert tensor.is_contiguous(), "NCCL takes contiguous tensors only"
    size = int(np.prod(tensor.shape)) * tensor.element_size()
    if size == 0:
        return np.zeros(0, np.uint8)
    return np.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()), np.uint8)


def _parts(tensor, count):
    memory = _memory(tensor)
    assert len(memory) % count == 0, "The size must divide by the number of ranks"
    return memory.reshape(count, len(memory) // count)


def _combining(dtype, op):
    name = str(dtype).rpartition(".")[2].lower()
    both = {"MAX": np.maximum, "MIN": np.minimum, "PRODUCT": np.multiply}.get(op.name, np.add)

    @np.errstate(all="ignore")
    def combine(parts):
        values = [each.view(ml_dtypes.bfloat16 if name == "bfloat16" else name) for each in parts]
        if op.name == "AVG":
            values = [(each / len(parts)).astype(each.dtype) for each in values]
        return functools.reduce(both, values).view(np.uint8)

    return combine


def _into(out, combine):
    return lambda parts: np.copyto(_memory(out), combine(parts))


def _into_each(outs):
    return lambda parts: [np.copyto(_memory(a), b) for a, b in zip(outs, parts, strict=True)]


def _call(name, tensor, *more):
    """What all ranks must have alike."""
    return (name, str(tensor.dtype), len(_memory(tensor)), *map(str, more))


class Task:
    def __init__(self, channel, finish):
        self.channel, self.finish = channel, finish
        channel.pending.append(self)

    def wait(self, *_):
        while self.finish:
            first = self.channel.pending.popleft()
            finish, first.finish = first.finish, None
            finish()
        return True

    synchronize = cpu_wait = is_completed = wait


class Channel:
    def __init__(self, folder, rank, size):
        self.folder, self.rank, self.size = folder, rank, size
        self.counts, self.pending, self.batch = Counter(), deque(), None

    def wait(self):
        while self.pending:
            self.pending[0].wait()

    def put(self, kind, target, call, data):
        path = self._path("out", kind, self.rank, target)
        draft = path.with_suffix(".draft")
        draft.write_bytes(pickle.dumps((call, data), protocol=5))
        draft.replace(path)

    def expect(self, kind, source, call):
        """Returns a function that waits for the next such message."""
        path = self._path("in", kind, source, self.rank)

        def take():
            start = time.monotonic()
            while not path.exists():
                waited = time.monotonic() - start
                assert waited < SECONDS, f"NCCL would hang: rank {source} never came to {call}"
                time.sleep(min(0.0002 + waited / 4, 0.02))
            theirs, data = pickle.loads(path.read_bytes())
            path.unlink()
            assert theirs == call, f"NCCL would hang: {call} here, and {theirs} on rank {source}"
            return data

        return take

    def _path(self, side, *way):
        self.counts[side, way] += 1
        return Path("-".join(map(str, (self.folder, *way, self.counts[side, way]))))

    def _exchange(self, call, inputs, outgoing, deliver, sync):
        """Sends each rank its item of `outgoing`, and later calls `deliver` with what has come."""
        is_at_once = sync and self.batch is None and not self.pending
        watched = [] if is_at_once else [(each, _memory(each).copy()) for each in inputs]
        others = [rank for rank in range(self.size) if rank != self.rank]
        for rank in others:
            self.put("all", rank, call, outgoing[rank])
        takes = [self.expect("all", rank, call) for rank in others]
        own = copy.copy(outgoing[self.rank])
        takes.insert(self.rank, lambda: own)

        def finish():
            same = all(np.array_equal(_memory(each), before) for each, before in watched)
            assert same, f"A race on NCCL: the input of {call} changed before it was waited for"
            deliver([take() for take in takes])

        return self._task(finish, sync)

    def _to_all(self, call, tensor, deliver, sync):
        return self._exchange(call, [tensor], [_memory(tensor)] * self.size, deliver, sync)

    def _task(self, finish, sync):
        task = Task(self, finish)
        if sync and self.batch is not None:
            self.batch.append(task)
        elif sync:
            task.wait()
        return task

    def all_reduce(self, tensor, op=_SUM, sync_op=True):
        return self.reduce(tensor, None, op, sync_op)

    def allreduce(self, tensor, op=_SUM):
        return self.all_reduce(tensor, op, sync_op=False)

    def reduce(self, tensor, dst, op=_SUM, sync_op=True):
        deliver = _into(tensor, _combining(tensor.dtype, op)) if dst in (None, self.rank) else list
        return self._to_all(_call("reduce", tensor, dst, op), tensor, deliver, sync_op)

    def broadcast(self, tensor, src, sync_op=True):
        call = _call("broadcast", tensor, src)
        if src == self.rank:
            return self._to_all(call, tensor, list, sync_op)
        return self._exchange(call, [], [None] * self.size, _into(tensor, itemgetter(src)), sync_op)

    def all_gather(self, out, own, sync_op=None):
        if sync_op is None:  # the older form has the input first
            return self.all_gather_into_tensor(own, out, False)
        return self._to_all(_call("gather", own), own, _into_each(out), sync_op)

    def all_gather_into_tensor(self, out, own, sync_op=True):
        return self._to_all(_call("gather", own), own, _into(out, np.concatenate), sync_op)

    def all_gather_partial(self, out, whole, count, index, sync_op=False):
        outgoing = [_parts(whole, count)[index]] * self.size
        call = _call("gather partial", whole)
        return self._exchange(call, [], outgoing, _into(out, np.concatenate), sync_op)

    def reduce_scatter_tensor(self, out, whole, op=_SUM, sync_op=True):
        call, deliver = _call("reduce-scatter", out, op), _into(out, _combining(out.dtype, op))
        return self._exchange(call, [whole], _parts(whole, self.size), deliver, sync_op)

    def reduce_scatter(self, out, pieces, op=_SUM, sync_op=True):
        call, deliver = _call("reduce-scatter", out, op), _into(out, _combining(out.dtype, op))
        return self._exchange(call, pieces, list(map(_memory, pieces)), deliver, sync_op)

    def all_to_all(self, outs, pieces, sync_op=True):
        outgoing = list(map(_memory, pieces))
        return self._exchange(("all-to-all",), pieces, outgoing, _into_each(outs), sync_op)

    def all_to_all_single(self, out, whole, out_sizes=(), in_sizes=(), sync_op=True):
        def cut(tensor, sizes):
            sizes = list(sizes) or [tensor.shape[0] // self.size] * self.size
            assert sum(sizes) == tensor.shape[0], "The sizes must add up to the rows"
            row = len(_memory(tensor)) // max(tensor.shape[0], 1)
            return np.split(_memory(tensor), np.cumsum(sizes)[:-1] * row)

        def deliver(parts):
            for place, part in zip(cut(out, out_sizes), parts, strict=True):
                assert len(place) == len(part), "NCCL would hang: the ranks' sizes do not match"
                place[:] = part

        call = ("all-to-all", str(whole.dtype))
        return self._exchange(call, [whole], cut(whole, in_sizes), deliver, sync_op)

    def all_to_all_tensor(self, out, whole, sync_op=True):
        return self.all_to_all_single(out, whole, (), (), sync_op)

    def alltoall(self, out, whole):
        return self.all_to_all_tensor(out, whole, sync_op=False)

    def barrier(self, *_):
        return self._exchange(("barrier",), [], [None] * self.size, list, True)

    def send(self, tensor, dst, sync_op=True):
        return self.send_partial(tensor, dst, 1, 0, sync_op)

    def recv(self, tensor, src, sync_op=True):
        return self.recv_partial(tensor, src, 1, 0, sync_op)

    def send_partial(self, tensor, dst, count, index, sync_op=False):
        self.put("pair", dst, _call("send", tensor, count), _parts(tensor, count)[index])
        return self._task(lambda: None, False)

    def recv_partial(self, tensor, src, count, index, sync_op=False):
        take = self.expect("pair", src, _call("send", tensor, count))
        return self._task(lambda: np.copyto(_parts(tensor, count)[index], take()), sync_op)

    def _start_coalescing(self):
        self.batch = []

    def _end_coalescing(self, *_):
        batch, self.batch = self.batch, None
        for task in batch:
            task.wait()

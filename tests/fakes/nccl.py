"""Wherever Paddle would make a gloo group, makes one with the name and all the calls of NCCL's."""

import atexit
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import paddle
from paddle.base import core

import launch
from fakes.channel import Channel

_CALLS = re.compile("all|reduce|send|recv|broadcast|barrier|gather|scatter|_.*_coalescing")
_channels = []
_stores = []  # a gloo group does not keep its store alive
_create_gloo, _create_reducer = core.ProcessGroupGloo.create, core.EagerReducer


class _Group:
    """Not of gloo's class, whose every group keeps threads that poll until the process ends."""

    def __init__(self, channel):
        self.channel = channel

    def name(self):
        return "NCCL"

    def rank(self):
        return self.channel.rank

    def size(self):
        return self.channel.size


def synchronize(*_):
    for channel in _channels:
        channel.wait()


def _serve_store():
    port = launch.free_port()
    try:
        _stores.append(core.TCPStore("127.0.0.1", port, True, 0))
    except (RuntimeError, ValueError):  # another process took the port in between
        return _serve_store()
    return port


def _create_group(store, rank, size, group_id=0):
    if not _channels and rank == 0:
        store.set("messages", tempfile.mkdtemp())
    _channels.append(Channel(Path(store.get("messages").decode(), str(group_id)), rank, size))
    return _Group(_channels[-1])


def _create_connected_reducer(parameters, indices, are_sparse, group, *others):
    """DataParallel's is C++, and needs real gloo, whose groups race on a shared store."""
    channel = group.channel
    port = paddle.to_tensor([_serve_store() if channel.rank == 0 else 0])
    channel.broadcast(port, 0)
    if channel.rank > 0:
        _stores.append(core.TCPStore("127.0.0.1", port.item(), False, 0))
    connected = _create_gloo(_stores[-1], channel.rank, channel.size, port.item())
    return _create_reducer(parameters, indices, are_sparse, connected, *others)


def _method(name, **fixed):
    return lambda group, *given, **named: getattr(group.channel, name)(*given, **named | fixed)


@contextlib.contextmanager
def enabled():
    gloo = core.ProcessGroupGloo
    gloo.create, core.EagerReducer = staticmethod(_create_group), _create_connected_reducer
    for name in filter(_CALLS.match, dir(gloo)):
        plain = name.removesuffix("_on_calc_stream")
        setattr(_Group, name, _method(plain, **{} if plain == name else {"sync_op": True}))
    core.nccl_version = lambda: 22105  # 2.21.5
    paddle.device.synchronize = paddle.device.cuda.synchronize = synchronize
    atexit.register(_end)  # after the script's own handlers, which may communicate
    try:
        yield
    except BaseException as end:
        if not isinstance(end, SystemExit) or end.code:
            atexit.unregister(_end)
        raise


def _end():
    if not _channels:
        return None
    world = _channels[0]
    world.barrier()  # or the first to end would take its stores from the others
    if world.rank > 0:
        return world.put("last", 0, "end", None)
    for rank in range(1, world.size):
        world.expect("last", rank, "end")()
    return shutil.rmtree(world.folder.parent)

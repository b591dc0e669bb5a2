"""Gives gloo's groups the name and all the calls of NCCL's."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import paddle
from paddle.base import core

import launch
from support.stand_ins.channel import Channel

_CALLS = ("all_", "reduce", "send", "recv", "broadcast", "barrier", "_start", "_end")
_channels = {}
_stores = []  # a gloo group does not keep its store alive
_create_gloo, _create_reducer = core.ProcessGroupGloo.create, core.EagerReducer


def synchronize(*_):
    for channel in _channels.values():
        channel.wait()


def _serve_store():
    port = launch.free_port()
    try:
        _stores.append(core.TCPStore("127.0.0.1", port, True, 0))
    except (RuntimeError, ValueError):  # another process took the port in between
        return _serve_store()
    return port


def _create_group(store, rank, size, group_id=0):
    """A gloo group of this rank alone serves as a handle. Connecting ranks takes a second."""
    if not _channels:
        _serve_store()
        if rank == 0:
            store.set("messages", tempfile.mkdtemp())
    group = _create_gloo(_stores[0], 0, 1, group_id)
    _channels[group] = Channel(Path(store.get("messages").decode(), str(group_id)), rank, size)
    return group


def _create_connected_reducer(parameters, indices, are_sparse, group, *others):
    """DataParallel's is C++, and needs real gloo, whose groups race on a shared store."""
    channel = _channels[group]
    port = paddle.to_tensor([_serve_store() if channel.rank == 0 else 0])
    channel.broadcast(port, 0)
    if channel.rank > 0:
        _stores.append(core.TCPStore("127.0.0.1", port.item(), False, 0))
    connected = _create_gloo(_stores[-1], channel.rank, channel.size, 0)
    return _create_reducer(parameters, indices, are_sparse, connected, *others)


def _method(name, **fixed):
    return lambda group, *given, **named: getattr(_channels[group], name)(*given, **named | fixed)


@contextlib.contextmanager
def enabled():
    gloo = core.ProcessGroupGloo
    gloo.create, core.EagerReducer = staticmethod(_create_group), _create_connected_reducer
    gloo.name = lambda _: "NCCL"
    gloo.rank, gloo.size = (lambda g: _channels[g].rank), (lambda g: _channels[g].size)
    for name in vars(Channel):
        if name.startswith(_CALLS):
            setattr(gloo, name, _method(name))
            setattr(gloo, f"{name}_on_calc_stream", _method(name, sync_op=True))
    paddle.device.synchronize = paddle.device.cuda.synchronize = synchronize
    try:
        yield
    except SystemExit as end:
        if end.code:
            raise
    if world := next(iter(_channels.values()), None):
        _end(world)


def _end(world):
    world.barrier()  # or the first to end would take its stores from the others
    if world.rank > 0:
        return world.put("last", 0, "end", None)
    for rank in range(1, world.size):
        world.expect("last", rank, "end")()
    return shutil.rmtree(world.folder.parent)

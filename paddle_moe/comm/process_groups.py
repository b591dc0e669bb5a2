"""Makes communication groups. What differs between NCCL and gloo in doing so is here."""

import itertools
import socket
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_moe._paddle.fleet import gloo_backend, tcp_store
from paddle_moe.comm.collectives import all_gather_json, is_gloo

_made: dict[str, dict[tuple[int, ...], Group | None]] = defaultdict(dict)
_stores: list[Any] = []  # a gloo group does not keep its store alive
# Far above the ones that Paddle hands out. Ranks meet under a group's id, so all count those alike.
_shared_ids, _own_ids = itertools.count(1 << 20), itertools.count(1 << 24)


def start() -> None:
    if dist.get_world_size() > 1 and not dist.is_initialized():
        dist.init_parallel_env()


def world() -> Group:
    start()
    return dist.get_group(0) if dist.get_world_size() > 1 else alone()


def alone() -> Group:
    """A group of this rank only. None would not do: Paddle takes it for the whole world."""
    return Group(0, next(_own_ids), [dist.get_rank()])


def split(parts: Sequence[tuple[int, ...]], purpose: str = "") -> Group:
    """This rank's group, when every rank calls it with the same partition of the world.

    On NCCL, a `purpose` gets communicators of its own, whose work queues behind no other's.
    """
    mine = next(part for part in parts if dist.get_rank() in part)
    shared = [part for part in parts if len(part) > 1]
    made = _made["" if not shared or is_gloo(world()) else purpose]
    if shared and len(parts) == 1 and made is _made[""]:
        return world()
    if not all(part in made for part in shared):
        group_id = next(_shared_ids)
        if not is_gloo(world()):
            made.update({part: dist.new_group(list(part)) for part in shared})
        elif len(mine) > 1:
            made[mine] = _new_gloo_group(mine, group_id)
        else:
            all_gather_json(0, world())  # in which the others tell their ports
        made.update(dict.fromkeys(set(shared) - set(made)))  # gloo makes only this rank's group
    return made[mine] if len(mine) > 1 else alone()


def _new_gloo_group(ranks: tuple[int, ...], group_id: int) -> Group:
    """Groups from `new_group` share one store and race for its keys, so each gets its own."""
    _stores.append(new_store(ranks))
    backend = gloo_backend(_stores[-1], ranks, group_id)
    name = f"paddle_moe_{group_id}"
    return Group(ranks.index(dist.get_rank()), group_id, list(ranks), pg=backend, name=name)


def new_store(ranks: tuple[int, ...]) -> Any:
    """A key-value store that the first of these ranks serves. Every rank must call it."""
    host = dist.ParallelEnv().trainer_endpoints[ranks[0]].rpartition(":")[0]
    store, port = _serve_store(host) if dist.get_rank() == ranks[0] else (None, 0)
    port = all_gather_json(port, world())[ranks[0]]
    return store or tcp_store(host, port, serve=False)


def _serve_store(host: str, attempts: int = 5) -> tuple[Any, int]:
    with socket.socket() as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    try:
        return tcp_store(host, port, serve=True), port
    except (RuntimeError, ValueError):  # another process took the port in between
        if attempts == 1:
            raise
        return _serve_store(host, attempts - 1)

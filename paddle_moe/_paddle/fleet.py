"""Reads fleet's topology, ZeRO partitions and tied pipeline weights, and makes process groups."""

import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import (
    ColumnParallelLinear,
    PipelineLayer,
    pipeline_parallel,
)
from paddle.distributed.fleet.utils.sequence_parallel_utils import ColumnSequenceParallelLinear


def fleet_topology() -> Any | None:
    """Fleet's HybridCommunicateGroup, or None before `fleet.init`."""
    return getattr(paddle.distributed.fleet.fleet, "_hcg", None)


def fleet_keeps_gradients_in_buffers() -> bool:
    topology = fleet_topology()
    if topology is None or topology.get_sharding_parallel_world_size() == 1:
        return False
    zero = paddle.distributed.fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    return bool(zero.split_param or zero.tensor_fusion)


class FleetSlice(NamedTuple):
    """Describes this rank's ZeRO partition of a parameter under fleet's `split_param`."""

    whole: paddle.Tensor
    flat: paddle.Tensor  # which the optimizer inside has, and which may run on into padding
    span: range
    fill: Callable[[], None]  # gives `flat` its memory, which fleet does only in a step


def slices_of(optimizer: Any) -> list[FleetSlice]:
    """Empty, unless it is fleet's optimizer for `split_param`."""
    if "_slice_params" not in vars(optimizer):
        return []
    optimizer._collect_comm_buffers()
    buffers = optimizer._comm_buffer_list
    views = {
        name: view for each in buffers for name, view in each._sharding_param_grad_view.items()
    }
    found = []
    for whole in (each for each in optimizer._parameter_list if each.name in views):
        view, flat = views[whole.name], optimizer._slice_params[whole.name]
        span = range(
            view._param_begin - view._index, min(view._param_end - view._index, int(whole.size))
        )
        found.append(
            FleetSlice(whole, flat, span or range(0), partial(view.fill_slice_param, flat))
        )
    return found


def is_column_layer(layer: object) -> bool:
    return isinstance(layer, ColumnParallelLinear | ColumnSequenceParallelLinear)


def expert_mesh(topology: Any) -> Any | None:
    """Fleet's mesh of experts, which exists only with an `ep_degree` above 1."""
    return getattr(topology, "_moe_topo", None)


def tcp_store(host: str, port: int, *, serve: bool) -> Any:
    """Paddle sends a request in several small writes, which TCP would hold back for 40 ms."""
    store = core.TCPStore(host, port, serve, 0)
    for descriptor in filter(Path.is_socket, list(Path("/proc/self/fd").iterdir())):
        # With this type, Python leaves the blocking mode alone, which the copy has in common.
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        with suppress(OSError), socket.fromfd(int(descriptor.name), socket.AF_INET, kind) as copy:
            if copy.getpeername()[1:2] == (port,):
                copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def gloo_backend(store: Any, ranks: Sequence[int], group_id: int) -> Any:
    rank = ranks.index(paddle.distributed.get_rank())
    return core.ProcessGroupGloo.create(store, rank, len(ranks), group_id)


def clip_inside(clip: Any) -> Any:
    """The clip that fleet's optimizer, or PaddleFormers' version of it, has put its own around."""
    while type(clip).__name__ in ("HybridParallelClipGrad", "MoEHybridParallelClipGrad"):
        clip = clip._clip
    return clip


def group_of_reducer(wrapper: paddle.DataParallel) -> Any | None:
    """The ranks that a DataParallel averages over. None if it reduces nothing."""
    return wrapper.group if "_reducer" in vars(wrapper) else None


class FleetTie(NamedTuple):
    """Describes a tied weight, whose gradient fleet sums over the pipeline stages that hold it."""

    name: str  # the same on those stages
    is_first: bool
    sums: int  # how many all-reduces this copy takes part in


def pipelines_in(model: Any) -> list[PipelineLayer]:
    layers = model.sublayers(include_self=True) if isinstance(model, paddle.nn.Layer) else []
    return [each for each in layers if isinstance(each, PipelineLayer)]


def ties_of(pipeline: PipelineLayer) -> Iterator[tuple[paddle.Tensor, FleetTie]]:
    """The pipeline's tied weights. Paddle 3.3 means to set their `is_firstly_shared`, but fails."""
    names = {id(layer): name for name, layer in pipeline.shared_layers.items()}
    found: dict[int, list[tuple[paddle.Tensor, str, int]]] = defaultdict(list)
    for link in getattr(pipeline, "shared_comm", {}).values():
        layer, listed = link["layer"], link["weight_attr"]
        for attribute in [listed] if isinstance(listed, str) else listed:
            weight = getattr(layer, attribute)
            found[id(weight)].append(
                (weight, f"{names[id(layer)]}.{attribute}", min(link["ranks"]))
            )
    for links in found.values():
        weight, name, first = links[0]
        yield weight, FleetTie(name, first == paddle.distributed.get_rank(), len(links))


@cache
def before_each_pipeline_forward(hook: Callable[[], None]) -> None:
    """Adds a listener to fleet's own list of hooks, which older versions lack."""
    if register := getattr(pipeline_parallel, "register_global_pipeline_parallel_hook", None):
        location = pipeline_parallel.PipelineParallelMicroStepLocations.FORWARD_BEGIN
        register(location, lambda **_: hook())

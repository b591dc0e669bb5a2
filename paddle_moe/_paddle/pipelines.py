"""Fleet's pipeline, and the weights that it ties across stages."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer, pipeline_parallel


class FleetTie(NamedTuple):
    """A weight whose gradient fleet sums over the stages that hold it."""

    name: str  # the same on those stages
    is_first: bool
    sums: int  # how many all-reduces this copy takes part in


def pipelines_in(model: Any) -> list[PipelineLayer]:
    layers = model.sublayers(include_self=True) if isinstance(model, paddle.nn.Layer) else []
    return [each for each in layers if isinstance(each, PipelineLayer)]


def ties_of(pipeline: PipelineLayer) -> Iterator[tuple[paddle.Tensor, FleetTie]]:
    """Paddle 3.3 means to mark these `is_firstly_shared`, and never does."""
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

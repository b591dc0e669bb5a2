"""Learns which weights fleet's pipeline ties, from the model, since they carry no mark."""

from typing import Any
from weakref import WeakSet

from paddle_moe._paddle.pipelines import before_each_pipeline_forward, pipelines_in, ties_of
from paddle_moe.interop import calls, marks, paddles_reducers

_marked: WeakSet[Any] = WeakSet()


def watch_pipelines() -> None:
    """Has each pipeline's ties marked when it first runs, however it is then stepped."""
    before_each_pipeline_forward(mark_running_pipeline)


def mark_running_pipeline() -> None:
    if (pipeline := calls.running_pipeline()) is not None and pipeline not in _marked:
        mark_ties(pipeline)


def mark_ties(model: Any) -> None:
    for pipeline in pipelines_in(model):
        ties = {id(weight): tie for weight, tie in ties_of(pipeline)}
        for parameter in pipeline.parameters():
            marks.set_fleet_tie(parameter, ties.get(id(parameter)))
        paddles_reducers.keep_gradients_in_reach(p for p in pipeline.parameters() if id(p) in ties)
        _marked.add(pipeline)

"""Raises for adapters, such as LoRA, that would get wrong gradients in a sharded model."""

from paddle import Tensor, nn

from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import spec_of
from paddle_moe.moe.layer import MoELayer
from paddle_moe.sharding.engine import layout_of
from paddle_moe.sharding.layers import (
    AttributeKeepingLayer,
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelHead,
)
from paddle_moe.sharding.stages import OnOtherStage

# An adapter around one of these would lie outside the collective that it makes.
_COMMUNICATING = (ColumnParallelLinear, RowParallelLinear, VocabParallelHead)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_OTHER_PLACES = ("o_proj", "up_proj", "down_proj", "c_attn", "c_fc", "c_proj", "lm_head")


def require_fit(model: nn.Layer) -> None:
    layout = layout_of(model)
    if layout is None or layout.tp * layout.ep * layout.pp == 1:
        return
    for path, layer in model.named_sublayers(include_self=True):
        if layout.pp > 1 and path and not isinstance(layer, nn.LayerList | AttributeKeepingLayer):
            _check_stage(path, layer)
        if isinstance(layer, MoELayer) and layout.ep > 1:
            _check_experts(f"{path}.experts", layer)
        for name, child in layer.named_children() if layout.tp > 1 else ():
            where = f"{path}.{name}".lstrip(".")
            if name in _PROJECTIONS and hasattr(layer, "copied_heads"):
                _check_projection(where, child, is_whole=name != "q_proj" and layer.copied_heads)
            elif name in _OTHER_PLACES:
                _check_untouched(where, child, layout)


def _check_stage(path: str, layer: nn.Layer) -> None:
    is_wrapper = any(isinstance(each, OnOtherStage) for each in layer.children())
    if is_wrapper and not all(spec_of(each).is_tied for each in layer.parameters()):
        raise ValueError(
            f"{path} has an adapter, though its layer is on another stage. Adapt only the layers "
            "for which paddle_moe.sharding.is_here is true."
        )


def _trained(layer: nn.Layer) -> list[tuple[str, Tensor]]:
    return [(name, each) for name, each in layer.named_parameters() if not each.stop_gradient]


def _check_projection(path: str, projection: nn.Layer, is_whole: bool) -> None:
    for name, parameter in _trained(projection):
        spec = spec_of(parameter)
        is_partial = spec.split or spec.sequence_parallel
        if is_whole and is_partial:
            raise ValueError(
                f"{path}.{name} has is_distributed or sequence_parallel set, but tp does not "
                "divide the key heads, so it is replicated. Leave it whole, and set neither."
            )
        if not is_whole and not is_partial:
            raise ValueError(
                f"{path}.{name} serves only this rank's heads. If it has a column for each output, "
                "shard it with paddle_moe.sharding.split_parameter(weight, layout, granularity="
                "head_dim). Otherwise set its sequence_parallel to True, which sums its gradient."
            )


def _check_untouched(path: str, layer: nn.Layer, layout: Layout) -> None:
    inside = [
        each for each in layer.sublayers(include_self=True) if isinstance(each, _COMMUNICATING)
    ]
    known = {id(getattr(each, name, None)) for each in inside for name in ("weight", "bias")}
    is_added = inside and any(id(each) not in known for each in layer.parameters())
    if is_added or any(
        isinstance(each, VocabParallelHead) and each is not layer for each in inside
    ):
        raise ValueError(
            f"{path} has an adapter, which under tp={layout.tp} would see only this rank's shard. "
            "Adapt q_proj, k_proj, v_proj or the experts, or use tp=1."
        )


def _check_experts(path: str, layer: MoELayer) -> None:
    for name, parameter in _trained(layer.experts):
        has_all = parameter.ndim == 3 and len(parameter) == layer.num_experts
        if not has_all and not spec_of(parameter).expert:
            raise ValueError(
                f"{path}.{name} does not have is_expert set, so its gradient would be mixed with "
                "those of other ranks' experts. Make it for all experts, and shard it with "
                "paddle_moe.sharding.split_experts. Put one that all share around the MoELayer."
            )

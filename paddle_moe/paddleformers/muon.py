"""Turns the trainer's `muon_*` arguments and its model's fused weights into what Muon needs."""

import re
from typing import Any

from paddle import Tensor, nn

from paddle_moe._paddle.callers import PADDLEFORMERS
from paddle_moe.layout import muon_rules
from paddle_moe.layout.names import remember_names
from paddle_moe.layout.spec import spec_of
from paddle_moe.sharding.shards import declare_parts

_ARGUMENTS = {
    **{name: name for name in ("muon_version", "muon_extra_scale_factor", "muon_exclude_patterns")},
    **{name: f"muon_{name}" for name in ("momentum", "ns_steps", "ns_coeff_type", "ns_coeffs")},
}
_MODES = ("split_head", "split_qkv", "fused_qkv")
_APART = re.compile(r"[qkv]_proj|(q|kv)_b_proj")
_QKV = re.compile(r"qkv|query_key_value|c_attn|W_pack")
_GATE_AND_UP = re.compile(r"gate_up|up_gate")


def muon_options(model: nn.Layer, args: Any) -> dict[str, Any]:
    """Declares the parts of the weights that have none declared, and returns Muon's arguments."""
    if (mode := args.muon_qkv_update_mode) not in _MODES:
        raise ValueError(f"muon_qkv_update_mode is {mode!r}. Use one of {', '.join(_MODES)}.")
    remember_names(model)
    options = {ours: getattr(args, theirs) for ours, theirs in _ARGUMENTS.items()}
    for layer in model.sublayers(include_self=True):
        own = dict(layer.named_parameters(include_sublayers=False))
        own |= {name: getattr(each, "weight", None) for name, each in layer.named_children()}
        for name, weight in own.items():
            if not isinstance(weight, Tensor) or weight.stop_gradient or spec_of(weight).parts:
                continue
            if muon_rules.takes_muon(weight, options["muon_exclude_patterns"] or ()):
                _declare(layer, name, weight, mode, args.muon_ffn_split)
    # The default asks for heads, where no attention is trained too.
    trained = (spec_of(each).parts for each in model.parameters() if not each.stop_gradient)
    has_heads = any(parts and parts.head_size for parts in trained)
    by_head = mode == "split_head" and has_heads
    return options | {"muon_qkv_update_mode": "split_head" if by_head else "split_qkv"}


def _is_paddleformers(kind: type) -> bool:
    """PaddleFleet's own layers fuse their weights in other ways, which depend on their config."""
    module = kind.__module__
    return module.startswith(PADDLEFORMERS) and not module.startswith("paddlefleet.transformer.")


def _declare(layer: nn.Layer, name: str, weight: Tensor, mode: str, splits_ffn: bool) -> None:
    family = next((kind.__name__ for kind in type(layer).__mro__ if _is_paddleformers(kind)), "")
    width, parts = weight.shape[-1], None
    if _APART.fullmatch(name) and mode == "split_head":
        size = getattr(layer, "head_dim", 0)
        parts = {"head_size": size} if size and width % size == 0 else None
    elif _QKV.search(name) and mode != "fused_qkv":
        parts = _of_attention(layer, family, name, width) if family else None
    elif _GATE_AND_UP.search(name) and splits_ffn:
        parts = {"parts": 2, "groups": width // 2 if "GptOss" in family else 1} if family else None
    else:
        return
    if parts is None:
        raise ValueError(
            f"Muon cannot tell which matrices or heads '{spec_of(weight).name}' is made of. Say so "
            "with paddle_moe.sharding.declare_parts, or set muon_qkv_update_mode='fused_qkv' and "
            "muon_ffn_split=False to take weights as they are."
        )
    declare_parts(weight, **parts)


def _of_attention(layer: Any, family: str, name: str, width: int) -> dict[str, Any] | None:
    if name == "qkv" and hasattr(layer, "num_heads"):  # of a vision encoder
        return {"parts": 3, "head_size": width // 3 // layer.num_heads}
    names = ("num_key_value_groups", "num_key_value_heads", "head_dim")
    queries, own_heads, size = (getattr(layer, each, 0) for each in names)
    if name != "qkv_proj" or width != own_heads * (queries + 2) * size:
        return None
    # All but Phi-3 keep each key and value head beside the queries that share it.
    groups = 1 if "Phi3" in family else layer.config.num_key_value_heads
    return {"parts": [queries, 1, 1], "groups": groups, "head_size": size}

"""Implements rotary position embeddings (RoPE), and reads their config fields."""

import math
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import _checks
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import cast, device_of, widened

FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")
_CONTEXT = "original_max_position_embeddings"
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT)
Parameters = dict[str, Any]


def read_parameters(fields: dict[str, Any], default_theta: float) -> Parameters:
    """Rope's parameters in the newer spelling. If a config has both, transformers' order holds."""
    source = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    _checks.instance(source, fields.get(source), dict | None, "a JSON object")
    given = dict(fields.get(source) or {})
    older_type = given.pop("type", "default")
    kind = _checks.choice(
        f"rope_type in {source}", given.pop("rope_type", older_type), ("default", "llama3")
    )
    given.setdefault("rope_theta", fields.get("rope_theta", default_theta))
    if given.get("partial_rotary_factor", 1) in (1, None):
        given.pop("partial_rotary_factor", None)
    if kind == "llama3" and _CONTEXT in fields:
        given[_CONTEXT] = fields[_CONTEXT]
    names = ("rope_theta", *(_LLAMA3 if kind == "llama3" else ()))
    if problems := _checks.listing(
        missing=[name for name in names if name not in given],
        unsupported=[str(name) for name in given if name not in names],
    ):
        raise ValueError(f"{source} does not fit rope_type '{kind}'. {problems}")
    for name in names:
        _checks.instance(name, given[name], int | float, "a number")
        if not 0 < given[name] < math.inf:
            raise ValueError(f"{name} is {given[name]}. It must be finite, and more than 0.")
    if kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        raise ValueError(f"high_freq_factor in {source} must be more than low_freq_factor.")
    return {"rope_type": kind, **given}


def in_both_spellings(parameters: Parameters) -> dict[str, Any]:
    """transformers 4 would pass over the newer one, and silently take its defaults."""
    scaling = {name: value for name, value in parameters.items() if name != "rope_theta"}
    older = None if parameters["rope_type"] == "default" else scaling
    return dict(zip(FIELDS, (dict(parameters), older, parameters["rope_theta"]), strict=True))


def frequencies(parameters: Parameters, head_dim: int) -> NDArray[np.float64]:
    plain = float(parameters["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    if parameters["rope_type"] == "default":
        return plain
    # What turns often within the original context is kept, and what turns seldom is slowed.
    factor, low, high, context = (parameters[name] for name in _LLAMA3)
    kept = np.clip((context * plain / (2 * math.pi) - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / factor)


class Rotary:
    """Computes RoPE's angles. It is no layer, whose cast to bf16 would round the frequencies."""

    def __init__(self, parameters: Parameters, head_dim: int) -> None:
        self.parameters, self._head_dim = dict(parameters), head_dim
        self._uploaded: dict[tuple[int, str], Tensor] = {}

    def angles(self, positions: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[batch, length, 1, head_dim / 2]`."""
        key = device_of(positions), dtype
        if key not in self._uploaded:
            values = frequencies(self.parameters, self._head_dim)
            self._uploaded[key] = paddle.to_tensor(values, dtype, positions.place)
        with without_auto_cast():
            angles = positions.astype(dtype).unsqueeze([2, 3]) * self._uploaded[key]
            return angles.cos(), angles.sin()


def rotate(heads: Tensor, angles: tuple[Tensor, Tensor], neighbours: bool) -> Tensor:
    cos, sin = angles
    pairs, axis = ([-1, 2], 4) if neighbours else ([2, -1], 3)
    with without_auto_cast():
        x, y = paddle.unstack(widened(heads).reshape([*heads.shape[:3], *pairs]), axis)
        turned = paddle.stack([x * cos - y * sin, y * cos + x * sin], axis)
    return cast(turned.reshape(heads.shape), heads.dtype)

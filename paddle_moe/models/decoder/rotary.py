"""Implements rotary position embeddings (RoPE), and reads their config fields."""

import math
import sys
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
_NEEDED = {"default": (), "linear": ("factor",), "llama3": _LLAMA3, "yarn": ("factor", _CONTEXT)}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # 0 stands for the default
Parameters = dict[str, Any]


def read_parameters(fields: dict[str, Any], default_theta: float, context: int) -> Parameters:
    """Rope's parameters in the newer spelling. If a config has both, transformers' order holds."""
    source = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    _checks.instance(source, fields.get(source), dict | None, "a JSON object")
    given = dict(fields.get(source) or {})
    older_type = given.pop("type", "default")
    kind = _checks.choice(
        f"rope_type in {source}", given.pop("rope_type", older_type), tuple(_NEEDED)
    )
    given.setdefault("rope_theta", fields.get("rope_theta", default_theta))
    if given.get("partial_rotary_factor", 1) in (1, None):
        given.pop("partial_rotary_factor", None)
    given.pop("finetuned", None)  # of YaRN's first models, and read by nothing
    original = fields.get(_CONTEXT, given.pop(_CONTEXT, context))
    if _CONTEXT in (names := ("rope_theta", *_NEEDED[kind])):
        given[_CONTEXT] = _positive(_CONTEXT, original)
    options = _take_yarn_options(given, context) if kind == "yarn" else {}
    if problems := _checks.listing(
        missing=[name for name in names if name not in given],
        unsupported=[str(name) for name in given if name not in names],
    ):
        raise ValueError(f"{source} does not fit rope_type '{kind}'. {problems}")
    for name in names:
        _positive(name, given[name])
    if kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        raise ValueError(f"high_freq_factor in {source} must be more than low_freq_factor.")
    if kind == "yarn" and given["rope_theta"] <= 1:
        raise ValueError(f"rope_theta is {given['rope_theta']}. With yarn it must be more than 1.")
    return {"rope_type": kind, **given, **options}


def _take_yarn_options(given: Parameters, context: int) -> Parameters:
    if given.get("factor", 1) is None:
        given["factor"] = context / given[_CONTEXT]
    found = {name: given.pop(name, None) or None for name in _YARN_OPTIONS}
    found["attention_factor"] = given.pop("attention_factor", None)
    options = {name: _positive(name, each) for name, each in found.items() if each is not None}
    if "truncate" in given:
        _checks.instance("truncate", given["truncate"], bool | None, "true or false")
        options["truncate"] = bool(given.pop("truncate"))
    return options


def _positive(name: str, value: Any) -> Any:
    _checks.instance(name, value, int | float, "a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}. It must be finite, and more than 0.")
    if value > sys.float_info.max:
        raise ValueError(f"{name} is too large. It must be {sys.float_info.max} or less.")
    return value


def in_both_spellings(parameters: Parameters) -> dict[str, Any]:
    """transformers 4 would pass over the newer one, and silently take its defaults."""
    scaling = {name: value for name, value in parameters.items() if name != "rope_theta"}
    older = None if parameters["rope_type"] == "default" else scaling
    return dict(zip(FIELDS, (dict(parameters), older, parameters["rope_theta"]), strict=True))


def frequencies(parameters: Parameters, head_dim: int) -> NDArray[np.float64]:
    plain = float(parameters["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    # What turns often within the original context is kept, and what turns seldom is slowed.
    kept: Any = parameters["rope_type"] == "default"
    if parameters["rope_type"] == "llama3":
        _, low, high, context = (parameters[name] for name in _LLAMA3)
        kept = np.clip((context * plain / (2 * math.pi) - low) / (high - low), 0, 1)
    elif parameters["rope_type"] == "yarn":
        kept = _kept_by_yarn(parameters, head_dim)
    return plain * (kept + (1 - kept) / parameters.get("factor", 1))


def _kept_by_yarn(parameters: Parameters, head_dim: int) -> NDArray[np.float64]:
    """A ramp from the pair that turns `beta_fast` times to the one that turns `beta_slow` times."""
    turns = np.array([parameters.get("beta_fast", 32), parameters.get("beta_slow", 1)], float)
    slowdown = float(parameters[_CONTEXT]) / (2 * math.pi * turns)
    first, last = head_dim / 2 * np.log(slowdown) / math.log(parameters["rope_theta"])
    if parameters.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def attention_factor(parameters: Parameters) -> float:
    """What YaRN multiplies queries and keys by, to keep attention as sharp in a longer context."""
    if parameters["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return float(parameters.get("attention_factor", usual))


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
            cos, sin, factor = angles.cos(), angles.sin(), attention_factor(self.parameters)
            return (cos, sin) if factor == 1 else (cos * factor, sin * factor)


def rotate(heads: Tensor, angles: tuple[Tensor, Tensor], neighbours: bool) -> Tensor:
    cos, sin = angles
    pairs, axis = ([-1, 2], 4) if neighbours else ([2, -1], 3)
    with without_auto_cast():
        x, y = paddle.unstack(widened(heads).reshape([*heads.shape[:3], *pairs]), axis)
        turned = paddle.stack([x * cos - y * sin, y * cos + x * sin], axis)
    return cast(turned.reshape(heads.shape), heads.dtype)

"""Decides which weights Muon takes as matrices, by their layers' classes, shapes and names."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from paddle import Tensor

from paddle_moe.layout import records
from paddle_moe.layout.names import layer_kind_of
from paddle_moe.layout.shard import Parts
from paddle_moe.layout.spec import Spec, spec_of

# Paddle names a parameter after the class of its layer.
_GENERATED = re.compile(r"(\w+_\d+)\.w_\d+")
_ANONYMOUS = re.compile(r"_?(eager|generated|param)\w*_\d+")
_HEAD_OR_BIAS = re.compile(r"lm_?head|\.b_\d")
_EMBEDDING = re.compile(
    r"(\b|_)(emb|embed(s|_tokens|_positions)?|wte|wpe)([._]w(eight)?)?(_\d+)?$", re.IGNORECASE
)
_BY_NAME = re.compile(
    r"\b(lm_head|router|shared_expert_gate)\b|(mlp|moe\w*|ffn|feed_forward)\.gate\b|^output\.\w+$"
    # Only in the name of the weight or its own layer, since a whole model may be an "embedder".
    r"|(embed(s|dings?|_tokens|_positions|_in|_out)?|_emb|norm|bias"
    r"|\b(wte|wpe|head|output_layer|classifier|score))(\.\w+)?$"
)


class MuonChoice(NamedTuple):
    """Records a parameter's rule under Muon, for `describe`."""

    takes_muon: bool
    by_head: bool = False


def takes_muon(parameter: Tensor, patterns: Sequence[str] = (), is_asked: bool = False) -> bool:
    """`is_asked` says that its group has `"use_muon": True`, which outweighs its name and tie."""
    spec, kind = spec_of(parameter), layer_kind_of(parameter)
    if not is_made_of_matrices(parameter) or spec.embedding or spec.gate or spec.norm or spec.bias:
        return False
    if is_excluded(parameter, patterns) or _HEAD_OR_BIAS.search(parameter.name):
        return False
    if "embedding" in parameter.name and kind != "linear":
        return False
    is_named = spec.name != parameter.name and bool(_BY_NAME.search(spec.name))
    # In a list, nothing but the name from its ParamAttr tells an embedding's from a Linear's.
    is_named |= kind is None and bool(_EMBEDDING.search(parameter.name))
    return is_asked or not (is_named or is_tied_head(parameter))


def is_made_of_matrices(parameter: Tensor) -> bool:
    """Whether it is a matrix or a stack of them, and not a vector or a convolution's kernel."""
    spec, kind = spec_of(parameter), layer_kind_of(parameter)
    if len(spec.shape) != 3 or spec.stacked:
        return len(spec.shape) == 2 + spec.stacked and kind != "convolution"
    # A layer of the user's may call the functional convolution.
    is_kernel = kind == "convolution" or parameter.name.startswith("conv")
    return (spec.shape[0] > 1 or spec.expert or spec.split) and not is_kernel


def hides_its_class(parameter: Tensor, names: Container[str]) -> bool:
    """Whether it may be an embedding's or a convolution's, for all that these Paddle names say."""
    spec, match = spec_of(parameter), _GENERATED.match(parameter.name)
    if layer_kind_of(parameter) or spec.stacked or spec.expert or spec.shard or spec.parts:
        return False
    if match is None:  # named by the user, as a Linear's weight may be too
        return len(spec.shape) == 3 and not _ANONYMOUS.match(parameter.name)
    has_bias = len(spec.shape) == 2 and f"{match[1]}.b_0" in names  # as no embedding has
    return not has_bias and not re.search("linear|^create_parameter", match[1])


def routers_among(parameters: Iterable[Tensor]) -> set[str]:
    """Paddle's names of those that the model's names show to be of a `gate` beside experts."""
    paths = [(spec, spec.name.split(".")) for spec in map(spec_of, parameters)]
    with_experts = {
        tuple(path[:at])
        for spec, path in paths
        for at, name in enumerate(path[:-1])
        if spec.expert or "expert" in name.lower() or "moe" in name.lower()
    }
    return {
        spec.paddle_name
        for spec, path in paths
        for at, name in enumerate(path[:-1])
        if name == "gate" and tuple(path[:at]) in with_experts and not spec.expert
    }


def is_excluded(parameter: Tensor, patterns: Sequence[str]) -> bool:
    names = spec_of(parameter).name, parameter.name
    return any(matches(each, name) for each in patterns for name in names)


def is_tied_head(parameter: Tensor) -> bool:
    """On a later stage a head may show only by its tie. A Linear cannot share an embedding's."""
    return spec_of(parameter).later_copy and "linear" not in parameter.name


def matches(pattern: str, name: str) -> bool:
    """Whether the name contains it. With a dot it is a path: mlp.gate is not in mlp.gate_proj."""
    is_path = "." in pattern and pattern[-1].isalnum()
    return f"{pattern}." in f"{name}." if is_path else pattern in name


def is_embedding(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and (spec_of(parameter).embedding or "embedding" in parameter.name)


def summary(parameter: Tensor, whole_shape: Sequence[int]) -> str:
    """Its rule under Muon, with its matrices, of a stack only this rank's."""
    chosen = records.read(parameter).muon_choice or MuonChoice(takes_muon(parameter))
    if not chosen.takes_muon:
        return "AdamW"
    *_, rows, width = whole_shape
    columns = parts_of(spec_of(parameter), width).columns(width, chosen.by_head)
    counts = Counter(each.width * each.groups for each in columns)
    stack = math.prod(parameter.shape[:-2])
    return "Muon, " + " + ".join(f"{stack * n} of [{rows}, {each}]" for each, n in counts.items())


def parts_of(spec: Spec, width: int) -> Parts:
    if spec.parts is not None and not spec.parts.fits(width):
        raise ValueError(
            f"Parameter '{spec.name}' has {width} columns in all, which do not make up "
            f"{spec.parts}. Correct its declare_parts."
        )
    return spec.parts or Parts()

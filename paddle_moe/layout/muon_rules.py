"""Decides which weights Muon takes as matrices, by the unsharded weight's shape and name."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from paddle_moe.layout import records
from paddle_moe.layout.shard import Parts
from paddle_moe.layout.spec import Spec, spec_of

# Paddle names a parameter after the class of its layer.
_BY_CLASS = re.compile(r"embedding|lm_?head|\.b_\d")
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
    spec = spec_of(parameter)
    if len(spec.shape) == 3 and not spec.stacked:
        is_matrix = (
            spec.shape[0] > 1 or spec.expert or spec.split
        ) and not parameter.name.startswith("conv")
    else:
        is_matrix = len(spec.shape) == 2 + spec.stacked
    if not is_matrix or spec.embedding or spec.gate or spec.norm or spec.bias:
        return False
    if any(matches(each, name) for each in patterns for name in (spec.name, parameter.name)):
        return False
    is_named = spec.name != parameter.name and bool(_BY_NAME.search(spec.name))
    is_other = is_named or is_tied_head(parameter)
    return not _BY_CLASS.search(parameter.name) and (is_asked or not is_other)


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

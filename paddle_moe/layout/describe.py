"""Prints a table of a rank's parameters, with their replicas and their memory."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from paddle import Tensor

from paddle_moe._paddle.tensors import gradient_of
from paddle_moe.layout import muon_rules
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.names import named
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import Spec, spec_of


def describe(parameters: Iterable[Tensor], layout: Layout) -> str:
    """Prints and returns a table of this rank's parameters. It does not communicate.

    The first line has the bytes that this rank would keep in training with Adam and
    `DistributedOptimizer`, where bf16 and fp16 weights have fp32 master weights and gradients. Each
    parameter then has a row with its name, its local shape, and these columns:

    - `role` says whether it is dense, an expert, a router or a norm, and how it is sharded.
    - `copies` lists the ranks that hold replicas of it.
    - `owner` lists the ranks whose gradient enters the norm.
    - `under Muon` gives its update rule, and the unsharded matrices that Muon would orthogonalize.
      It follows the newest `Muon` that has the parameter, or else Muon's defaults.

    Args:
        parameters: A model, or its parameters with or without their names.
        layout: The parallel layout.

    Returns:
        The text that it has printed.

    Raises:
        TypeError: An argument has the wrong type.
    """
    require_layout(layout)
    rows = [["parameter", "shape", "role", "copies", "owner", "under Muon"]]
    kept = np.zeros(3)
    for name, parameter in named(parameters):
        spec = spec_of(parameter)
        holders, copies, _ = layout.placement(parameter)
        kept += _bytes_kept(parameter, next(len(each) for each in copies if layout.rank in each))
        owner = _ranks(copies[0])
        owner = "first copy" if spec.later_copy else owner if spec.clipped else "none"
        rule = muon_rules.summary(parameter, _whole_shape(parameter, spec, layout))
        rows.append([name, str(list(parameter.shape)), _role(spec), _ranks(holders), owner, rule])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    sizes = "{:,.0f} bytes of weights, {:,.0f} of gradients and {:,.0f} of Adam's state".format(
        *kept
    )
    text = "\n".join([f"Rank {layout.rank} of {layout} keeps {sizes}", *lines])
    print(text)
    return text


def _bytes_kept(parameter: Tensor, partitions: int) -> tuple[float, float, float]:
    size, width = math.prod(parameter.shape), parameter.element_size()
    if parameter.stop_gradient:
        return size * width, 0, 0
    own = gradient_of(parameter)
    gradient = max(width, 4) if own is None else own.element_size()
    return size * width, size * gradient, size * (12 if width == 2 else 2 * width) / partitions


def _whole_shape(parameter: Tensor, spec: Spec, layout: Layout) -> Sequence[int]:
    if spec.shard is not None or not spec.split or spec.split_axis is None or spec.expert_over_tp:
        return spec.shape
    degree = layout.expert_tp if spec.expert else layout.tp
    return Shard.of_even_split(parameter.shape, spec.split_axis, None, degree, 0).whole_shape


def _role(spec: Spec) -> str:
    notes = {
        f"split over {'expert_tp' if spec.expert else 'tp'}": spec.split,
        "tied": spec.is_tied,
        "on every stage": spec.on_every_stage,
        "sequence parallel": spec.sequence_parallel,
        "not clipped": not spec.clipped,
    }
    return ", ".join([spec.label, *(note for note, applies in notes.items() if applies)])


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > 6:
        return f"{ranks[0]},{ranks[1]},...,{ranks[-1]} ({len(ranks)})"
    return ",".join(map(str, ranks))

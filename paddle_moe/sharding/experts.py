"""Declares a LayerList to be a rank's share of a layer's experts."""

from collections import Counter
from zlib import crc32

from paddle import nn

from paddle_moe import _checks
from paddle_moe._paddle.tensors import is_freed
from paddle_moe.comm import collectives
from paddle_moe.interop import data_parallel
from paddle_moe.layout import expert_lists
from paddle_moe.layout.layout import Layout, require_layout, signature
from paddle_moe.layout.replica_check import broadcast_to_replicas
from paddle_moe.layout.spec import spec_of
from paddle_moe.reduce import grad_hooks


def declare_experts(experts: nn.LayerList, layout: Layout) -> nn.LayerList:
    """Declares that a LayerList holds this rank's share of a layer's experts.

    Every rank of the pipeline stage must call it, before `shard_model` or `DataParallel`. Replicas
    of an expert take the first one's values.

    With n experts on each rank, rank r of `ep` holds the experts `r * n` to `r * n + n - 1`.
    Checkpoints, `gather_state_dict` and `gradient_norms` know them by those numbers, so a job
    resumes at any `ep`. The model's own names do not change.

    - Load weights with `load_checkpoint`. Paddle's `set_state_dict` goes by the model's own names,
      so it would give every rank the first experts of a gathered state dict.
    - An expert that gets no token after a resume is stepped as in the uninterrupted run, with the
      zero gradient that `clear_grad` had left.
    - Weights may be tied, and layers shared, inside one expert. A weight in several experts raises.
      With `ep` above 1, so does a trained weight that an expert shares with a dense layer, once a
      call is given the whole model. Each rank would train its own copy of it.

    Args:
        experts: This rank's experts, or a list of the full length with None for the other ranks'.
        layout: The parallel layout.

    Returns:
        The same list.

    Raises:
        TypeError: `experts` is not a LayerList, or has DistTensors.
        ValueError: The ranks' lists do not fit together, or the call comes too late.

    Examples:
        >>> experts = declare_experts(nn.LayerList([nn.Linear(4, 4), nn.Linear(4, 4)]), Layout())
        >>> experts[1].weight.is_expert
        True
    """
    require_layout(layout)
    stage = layout.groups["stage"]
    with collectives.failing_together(stage):
        _checks.instance("experts", experts, nn.LayerList, "a paddle.nn.LayerList")
        numbers = _numbers(experts, layout)
        own = [each for each in experts if each is not None]
        _require_undivided(experts, own, layout)
    _require_fitting_lists(own, layout)
    expert_lists.record(experts, expert_lists.Declaration(layout, numbers))
    broadcast_to_replicas([each for each in experts.parameters() if not is_freed(each)], layout)
    for each in experts.parameters():
        grad_hooks.expect_reduction(each, layout, is_due=False)
    return experts


def _numbers(experts: nn.LayerList, layout: Layout) -> list[int | None]:
    """Each entry's number among the experts of all ranks, or None if it is another rank's."""
    held = [index for index, each in enumerate(experts) if each is not None]
    if not held:
        raise ValueError("The list has no experts. Give every rank at least one.")
    own = range(layout.ep_rank * len(held), (layout.ep_rank + 1) * len(held))
    if len(held) == len(experts):
        return list(own)
    _checks.divides("ep", layout.ep, "the number of experts", len(experts))
    each = len(experts) // layout.ep
    if held != list(range(first := layout.ep_rank * each, first + each)):
        raise ValueError(
            f"The list has the experts {held[:10]} of {len(experts)}, but with "
            f"ep={layout.ep} this rank holds {first} to {first + each - 1}. Build those, and "
            "give None for the others."
        )
    return [index if index in own else None for index in range(len(experts))]


def _require_undivided(experts: nn.LayerList, own: list[nn.Layer], layout: Layout) -> None:
    """Raises unless each expert has tensors of its own, which nothing has taken for dense ones."""
    earlier = expert_lists.declaration_of(experts)
    if earlier is not None and signature(earlier.layout) != signature(layout):
        raise ValueError(f"The list is declared already, over {earlier.layout}. Use that layout.")
    listed = [
        (f"{at}.{name}", p) for at, each in enumerate(own) for name, p in each.named_parameters()
    ]
    times = Counter(id(parameter) for _, parameter in listed)
    is_spread = layout.ep * layout.expert_tp > 1
    for name, parameter in listed:
        spec = spec_of(parameter)
        if parameter.is_dist():
            raise TypeError(
                f"'{name}' is a DistTensor, whose placements say who holds it. Under auto-parallel "
                "leave out declare_experts, and set is_expert=True for the label."
            )
        if times[id(parameter)] > 1:
            raise ValueError(
                f"'{name}' is in several experts, and each rank would train its own copy. Give "
                "each expert its own, or keep the shared layer outside the list."
            )
        if spec.stacked:
            raise ValueError(f"'{name}' is a stack of experts itself. Shard it with split_experts.")
        if spec.layout is not None and not spec.expert and (is_spread or spec.split):
            raise ValueError(
                f"'{name}' has been sharded as a dense weight, of which ranks hold replicas. Call "
                "declare_experts before shard_model."
            )
        is_by_fleet = spec.split and spec.split_axis is not None
        if is_by_fleet and layout.expert_tp_group.ranks != layout.tp_group.ranks:
            raise ValueError(
                f"One of fleet's layers has sharded '{name}' over tp={layout.tp}, but the layout "
                f"has expert_tp={layout.expert_tp}. Make the two equal, or use nn.Linear."
            )
    if layout.ep > 1:
        if plain := [n for n, e in experts.state_dict().items() if not hasattr(e, "__dict__")]:
            raise ValueError(
                f"'{plain[0]}' is a buffer, on which this Paddle cannot set is_expert. Make it "
                "a frozen parameter, or use Paddle 3."
            )
        data_parallel.require_unwrapped(experts.parameters())


def _require_fitting_lists(own: list[nn.Layer], layout: Layout) -> None:
    """Raises on all ranks of the stage, unless all have as many experts, and replicas the same."""
    tensors = [[(n, str(p.dtype), p.shape) for n, p in each.named_parameters()] for each in own]
    stage = layout.groups["stage"]
    heard = collectives.all_gather_json([len(own), crc32(repr(tensors).encode())], stage)
    by_rank = dict(zip(stage.ranks, heard, strict=True))
    for rank, (count, digest) in by_rank.items():
        if count != heard[0][0]:
            raise ValueError(
                f"Rank {stage.ranks[0]} has {heard[0][0]} expert(s) in this list, and rank {rank} "
                f"has {count}. Give every rank as many, or use another ep."
            )
        if digest != by_rank[first := layout.grid.peers("expert_dp", rank)[0]][1]:
            raise ValueError(
                f"Ranks {first} and {rank} should hold replicas of the same experts, but their "
                "parameters have other names, types or shapes. Build them by layout.ep_rank."
            )

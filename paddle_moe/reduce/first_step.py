"""Checks with the other ranks, before the first reduction, for faults that it would hide."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.tensors import gradient_of, has_distinct_values, has_float_values
from paddle_moe.comm import collectives
from paddle_moe.layout import records
from paddle_moe.layout.plan import Listed, layer_of
from paddle_moe.layout.replica_check import Comparison, find_diverged, fingerprint_of
from paddle_moe.layout.spec import name_of
from paddle_moe.reduce.plan import ReduceGroup, ReducePlan

_TELLING_SIZE = 16  # fewer values may be the same on all ranks by chance


def require_valid_set_up(plan: ReducePlan) -> None:
    """Raises on all ranks for replicas that differ or are mixed up, and for sums that are done."""
    layout, own = plan.layout, plan.parameters
    shared = [each for each in plan.sums.values() if each.group.nranks > 1]
    ranks_of = {at: tuple(zip(each.group.ranks)) for each in shared for at in each.positions}
    values = {at: fingerprint_of(own[at]) if has_float_values(own[at]) else 0 for at in ranks_of}
    times = Counter(values.values())

    def is_telling(position: int) -> bool:
        return times[values[position]] == 1 and has_distinct_values(own[position])

    comparisons = {plan.places[at]: Comparison([values[at]], ranks_of[at]) for at in values}
    problems = [
        f"Parameter '{name}' has different values on ranks {ranks[0]} and {ranks[1]}, which should "
        "hold replicas of it. If it is an expert's, set is_expert=True. If not, start all ranks "
        "from one seed or through shard_model, and list their parameters in the same order."
        for name, ranks, _ in find_diverged(plan.parallel, comparisons, missing_is_zero=False)
    ]
    problems += [_mixed_up(plan, each, is_telling) for each in shared]
    partial = [own[at] for at in plan.sums["stage"].positions[:1]]
    problems.append(_summed_already(partial, layout.tp_group, list(range(layout.tp))))
    for position, stages in plan.ties:
        replica = [] if position is None else [own[position]]
        problems.append(_summed_already(replica, layout.pp_group, stages))
    problem = next(filter(None, problems), None)
    collectives.raise_together(ValueError(problem) if problem else None, layout.world)


class _Origin(NamedTuple):
    """Holds what Paddle's name for a parameter, such as linear_2.w_0, says of its layer."""

    layer: tuple[str, int]
    role: tuple[str, str, int]  # the layer's kind, "w_0", and a place that tells the layers apart
    unlisted_before: int  # layers of its kind that the rank has built earlier, and does not list
    unlisted: int  # all of those, earlier and later


def _mixed_up(plan: ReducePlan, group: ReduceGroup, is_telling: Callable[[int], bool]) -> str:
    """Returns an error message if the ranks list different parameters in one place."""
    (first, ours), *others = group.lists.items()
    every, positions = plan.parallel.lists(group.peers), group.positions
    # A rank may replace a parameter in mid-run, which changes the order in which they were built.
    is_new = not any(records.read(plan.parameters[at]).reduction for at in positions)
    for rank, theirs in others:
        pairs = list(zip(ours, theirs, strict=True))
        places = [at for at, (a, b) in enumerate(pairs) if a.key != b.key]
        is_named = all(a.paddle_name != a.name == b.name for a, b in pairs)
        if not places and not (is_named and len({each.name for each in ours}) == len(ours)):
            origins = zip(
                _origins(ours, every[first], is_new),
                _origins(theirs, every[rank], is_new),
                strict=True,
            )
            places = _doubtful(pairs, list(origins), lambda at: is_telling(positions[at]))
        if places:
            return (
                f"Ranks {first} and {rank} list different parameters in the place of "
                f"'{plan.specs[positions[places[0]]].name}', whose gradients would be mixed. "
                "Freeze the same parameters on every rank, and list them in the same order. If "
                "they are the same, show it with the model's names: use shard_model or "
                "create_param_groups."
            )
    return ""


def _doubtful(
    pairs: list[tuple[Listed, Listed]],
    origins: list[tuple[_Origin, _Origin]],
    is_telling: Callable[[int], bool],
) -> list[int]:
    """The first place whose two names are not those of one parameter, if there is one.

    A rank that has built more layers before the model, or after it, shifts all names alike. Any
    other shift must be borne out by values that no other parameter is likely to have.
    """
    named = [at for at, (a, b) in enumerate(pairs) if a.layers_built and b.layers_built]
    shifts = [(b.unlisted_before - a.unlisted_before, b.unlisted - a.unlisted) for a, b in origins]
    is_uniform = any(all(shifts[at][0] == shifts[at][1] * end for at in named) for end in (0, 1))
    by_layer = defaultdict(list)
    for at in named:
        by_layer[origins[at][0].layer].append(at)
    for at in named:
        (ours, theirs), (shift, most), (a, b) = pairs[at], shifts[at], origins[at]
        have_same_count = ours.layers_built == theirs.layers_built
        is_renamed = (
            a.layer == b.layer and have_same_count and ours.paddle_name != theirs.paddle_name
        )
        if not min(0, most) <= shift <= max(0, most) or (a.role != b.role and have_same_count):
            return [at]
        if (a.role != b.role or is_renamed) and not is_telling(at):
            return [at]
        if most and not is_uniform and not any(map(is_telling, by_layer[a.layer])):
            return [at]
    return []


def _origins(members: list[Listed], listed: list[Listed], by_age: bool) -> Iterator[_Origin]:
    in_group, in_list = (
        sorted({layer_of(e.paddle_name) for e in own}) for own in (members, listed)
    )
    counts = Counter(kind for kind, _ in in_list)
    firsts: dict[tuple[str, int], int] = {}
    for at, each in enumerate(members):
        kind, number = layer = layer_of(each.paddle_name)
        place, earlier = (
            bisect_left(e, layer) - bisect_left(e, (kind, 0)) for e in (in_group, in_list)
        )
        role = (
            kind,
            each.paddle_name.partition(".")[2][:3],
            place if by_age else firsts.setdefault(layer, at),
        )
        yield _Origin(layer, role, number - earlier, each.layers_built - counts[kind])


def _summed_already(replica: list[Tensor], group: collectives.Group, among: list[int]) -> str:
    """Returns an error message if a partial gradient is summed. `replica` is this rank's or []."""
    is_new = len(among) > 1 and replica and records.read(replica[0]).reduction is None
    gradient, own = gradient_of(replica[0]) if is_new else None, None
    if gradient is not None and gradient.is_dense() and gradient.size >= _TELLING_SIZE:
        is_finite = ops.squared_l2_norm([gradient]).item() < float("inf")
        own = fingerprint_of(gradient) if is_finite and has_distinct_values(gradient) else None
    everyone = collectives.all_gather_json(own, group)
    if own is None or any(everyone[index] != own for index in among):
        return ""
    return (
        f"The gradient of parameter '{name_of(replica[0])}' should be a partial sum, but is the "
        "same on all of its ranks, so fleet's hooks or its pipeline have summed it already. Leave "
        "that parameter out of sync_gradients."
    )

"""Builds the parallel plan, which gives each parameter one key on all ranks that hold it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from paddle_moe._paddle.tensors import layers_built
from paddle_moe.comm import collectives, process_groups
from paddle_moe.layout.grid import Ranks
from paddle_moe.layout.spec import Spec
from paddle_moe.layout.topology import Topology

PARTLY_FROZEN = "A tied weight is frozen on only some of its stages. Freeze it on all, or on none."


class Listed(NamedTuple):
    """Describes a parameter as one rank lists it to the others."""

    key: str
    scope: str  # a stage, ":" and a part of it: the ranks that hold its shards and replicas
    name: str
    paddle_name: str
    layers_built: int  # of its layer's kind, by which Paddle's names differ between ranks
    shape: list[int]  # of that rank's tensor
    is_frozen: bool
    link: str  # the same on all stages, if it is tied across them or on every one
    is_first_copy: bool | None  # None unless it is tied
    details: Any  # whatever else the plan's reader needs to know of other ranks' parameters


class Tie(NamedTuple):
    """Describes a weight that is tied across pipeline stages."""

    copies: dict[int, Listed]  # by stage
    position: int | None  # None on a stage without a copy

    @property
    def first_copies(self) -> int:
        return sum(bool(each.is_first_copy) for each in self.copies.values())


class ParallelPlan:
    """Matches the parameters of all ranks, in one exchange. Every rank of the topology makes it.

    Within a scope, parameters match by their names in the model, or else by Paddle's names, or
    else by their order. Tied weights match by `shared_weight_name`, shape and order. The plan
    knows a parameter by its position in `specs`, and keeps none alive.

    Args:
        are_partial: Whether each rank lists only some, as under ZeRO, so that order says nothing.
        scope_of: Gives a position's scope, in place of the topology.
        details: A JSON value for each parameter, which other ranks find in their `Listed`.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        topology: Topology,
        *,
        are_partial: bool = False,
        scope_of: Callable[[int], str] | None = None,
        details: Sequence[Any] = (),
    ) -> None:
        self.specs, self.topology = specs, topology
        self.group = topology.group or process_groups.alone()
        self.is_matched = True  # or the lists of one scope have neither names nor length in common
        self.uneven: dict[int, int] = {}  # by rank, the lengths of a scope's lists, if they differ
        own = _listing(specs, scope_of or (lambda at: topology.scope(specs[at])), details)
        heard = collectives.all_gather_distinct(own, self.group)
        lists = {ranks[0]: [Listed(*row) for row in rows] for ranks, rows in heard}
        self._give_keys(lists, are_partial)
        self._lists = {rank: lists[ranks[0]] for ranks, _ in heard for rank in ranks}
        self.listed = self._lists[topology.rank]
        self.keys = [each.key for each in self.listed]
        self._keys_by_name: dict[int, dict[str, str]] = {}
        self.ties = self._find_ties()
        self._stages = {e.position: list(e.copies) for e in self.ties if e.first_copies == 1}

    def lists(self, ranks: Iterable[int] | None = None) -> dict[int, list[Listed]]:
        """What these ranks list, by default all. Of ranks that list the same, only the first."""
        firsts: dict[int, int] = {}
        for rank in self.group.ranks if ranks is None else ranks:
            firsts.setdefault(id(self._lists[rank]), rank)
        return {rank: self._lists[rank] for rank in firsts.values()}

    def keys_by_name(self, rank: int) -> dict[str, str]:
        if rank not in self._keys_by_name:
            self._keys_by_name[rank] = {each.name: each.key for each in self._lists[rank]}
        return self._keys_by_name[rank]

    def replicas(self, position: int, in_stage: Ranks) -> tuple[Ranks, ...]:
        """Returns the replicas of `in_stage` ranks, and of their peers on a tie's other stages."""
        if (stages := self._stages.get(position)) is not None:
            pipelines = [self.topology.peers("pp", rank) for rank in in_stage]
            in_stage = tuple(each[stage] for stage in stages for each in pipelines)
        return tuple((rank,) for rank in in_stage)

    def gather(self, values: Mapping[int, Any]) -> dict[int, dict[str, Any]]:
        """Exchanges JSON values by position, and returns them by rank and key."""
        own = {self.keys[position]: value for position, value in values.items()}
        heard = collectives.all_gather_distinct(own, self.group)
        return {rank: theirs for ranks, theirs in heard for rank in ranks}

    def require_valid_ties(self, ties: Iterable[Tie]) -> None:
        """Raises on all ranks for a tie that is partly frozen, or has not one first copy."""
        with collectives.failing_together(self.group):
            for tie in ties:
                shape = next(iter(tie.copies.values())).shape
                if len({each.is_frozen for each in tie.copies.values()}) > 1:
                    raise ValueError(f"{PARTLY_FROZEN} It has the shape {shape}.")
                if tie.first_copies != 1:
                    raise ValueError(
                        f"The tied weight of shape {shape} on the stages {list(tie.copies)} has "
                        f"{tie.first_copies} replicas with is_firstly_shared=True. Set it on "
                        "exactly one, and tell tied weights of one shape apart with a "
                        "shared_weight_name attribute."
                    )

    def _give_keys(self, lists: dict[int, list[Listed]], are_partial: bool) -> None:
        scopes: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, listed in lists.items():
            for position, each in enumerate(listed):
                scopes[each.scope][rank].append(position)
        for scope, by_rank in scopes.items():
            rows = {rank: [lists[rank][at] for at in own] for rank, own in by_rank.items()}
            names, links = self._common_names(rows, are_partial), dict[str, str]()
            for rank, listed in rows.items():
                for name, each in zip(names[rank], listed, strict=True):
                    if each.link:
                        links.setdefault(name, key_of(scope.partition(":")[2], each.link))
            for rank, positions in by_rank.items():
                for name, at in zip(names[rank], positions, strict=True):
                    key = links.get(name) or key_of(scope, name)
                    lists[rank][at] = lists[rank][at]._replace(key=key)

    def _common_names(
        self, rows: dict[int, list[Listed]], are_partial: bool
    ) -> dict[int, list[str]]:
        lengths = {rank: len(listed) for rank, listed in rows.items()}
        if is_uneven := len(set(lengths.values())) > 1:
            self.uneven = lengths
        for field in ("paddle_name",) if are_partial else ("name", "paddle_name"):
            names = {rank: [getattr(e, field) for e in listed] for rank, listed in rows.items()}
            longest = set(names[max(lengths, key=lengths.__getitem__)])
            are_unique = all(len(set(each)) == len(each) for each in names.values())
            if are_unique and (are_partial or all(map(longest.issuperset, names.values()))):
                return names
        self.is_matched &= not is_uneven
        return {rank: [f"{at} of {size}" for at in range(size)] for rank, size in lengths.items()}

    def _find_ties(self) -> list[Tie]:
        """The same list on every stage of this rank's pipeline."""
        stages, positions = self.topology.peers("pp"), {k: at for at, k in enumerate(self.keys)}
        found: dict[str, Tie] = {}
        for stage, rank in enumerate(stages if len(stages) > 1 else ()):
            for each in self._lists[rank]:
                if each.is_first_copy is not None:
                    tie = found.setdefault(each.key, Tie({}, positions.get(each.key)))
                    tie.copies[stage] = each
        return list(found.values())


def key_of(scope: str, name: str) -> str:
    return f"{scope}/{name}"


def layer_of(paddle_name: str) -> tuple[str, int]:
    """The kind and the number of a parameter's layer: ("linear", 2) for linear_2.w_0."""
    kind, _, number = paddle_name.partition(".")[0].rpartition("_")
    return kind, int(number) if number.isdecimal() else 0


def _listing(
    specs: Sequence[Spec], scope_of: Callable[[int], str], details: Sequence[Any]
) -> list[Listed]:
    rows, seen = [], Counter[str]()
    for position, spec in enumerate(specs):
        link, shape = "", list(spec.local_shape)
        if spec.is_tied or spec.on_every_stage:
            kind = f"tied {spec.tie_name} {shape}" if spec.is_tied else f"every stage {shape}"
            seen[kind] += 1
            link = f"{kind} {seen[kind]}"
        names = spec.name, spec.paddle_name, layers_built(layer_of(spec.paddle_name)[0])
        tie = link, spec.first_copy if spec.is_tied else None
        more = details[position] if details else None
        rows.append(Listed("", scope_of(position), *names, shape, spec.frozen, *tie, more))
    return rows

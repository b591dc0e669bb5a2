"""Numbers the whole tensors of a job alike on all ranks: a slot for each, or for each expert."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe.comm import collectives
from paddle_moe.comm.collectives import Group
from paddle_moe.layout import ties
from paddle_moe.layout.names import name_of
from paddle_moe.layout.spec import spec_of

_Key = tuple[str, str]  # a scope and a name


class Slots(NamedTuple):
    """The whole tensors that a gradient is part of, as core/slots.h has them."""

    first: int = -1
    size: int = 0
    begin: int = 0
    last: int = 0

    @classmethod
    def of(cls, parameter: Tensor, first: int, begin: int) -> "Slots":
        count = count_of(parameter)
        if count < 2:
            return cls(first)
        return cls(first, math.prod(parameter.shape[1:]), begin, count - 1)


class Entry(NamedTuple):
    # The same on the ranks that hold pieces or copies of one tensor: a stage, ":" and a part of it.
    scope: str
    alias: str  # the same for its copies on other pipeline stages, or empty
    experts: int


def count_of(parameter: Tensor) -> int:
    is_stack = spec_of(parameter).stacked and parameter.ndim > 0
    return max(parameter.shape[0], 1) if is_stack else 1


def entries_of(
    named: Sequence[tuple[str, Tensor]], scope_of: Callable[[Tensor], str]
) -> dict[str, Entry]:
    aliases = {id(p): key for key, p in ties.tied_by_key([p for _, p in named]).items()}
    entries: dict[str, Entry] = {}
    seen: Counter[str] = Counter()
    for name, parameter in named:
        if name in entries:
            raise ValueError(
                f"Two parameters have the name '{name}', one of them '{name_of(parameter)}'. Ranks "
                "tell whole tensors apart by name, so give each its own."
            )
        spec, scope = spec_of(parameter), scope_of(parameter)
        if spec.on_every_stage:
            seen[kind := f"on every stage {list(parameter.shape)}"] += 1
            aliases[id(parameter)] = f"{kind} {seen[kind]}"
        if spec.stacked and not (spec.expert or spec.expert_over_tp) and _is_cut_across(parameter):
            raise ValueError(
                f"Parameter '{name_of(parameter)}' is_stacked, and its experts are spread over tp. "
                "Mark it mp_moe too."
            )
        alias = aliases.get(id(parameter), "")
        alias = alias and f"{alias} {scope.partition(':')[2]}"
        entries[name] = Entry(scope, alias, count_of(parameter))
    return entries


def _is_cut_across(parameter: Tensor) -> bool:
    shard = spec_of(parameter).shard
    return shard is not None and shard.shape[:1] != shard.whole_shape[:1]


class Directory:
    """A number for each whole tensor, alike on all ranks. All of the group must make it.

    Tensors match by name, or by order where ranks have as many under other names. With
    `are_parts`, each rank knows only some of them, and names alone decide. `values` are numbers
    for the slots of an entry, and any rank's that are not 0 become everyone's.
    """

    def __init__(
        self,
        entries: dict[str, Entry],
        group: Group,
        values: Mapping[str, list[float]],
        are_parts: bool = False,
    ) -> None:
        self.entries = entries
        own = [[name, *entry, values.get(name)] for name, entry in entries.items()]
        reports = [rows for _, rows in collectives.all_gather_distinct(own, group)]
        self._names = {} if are_parts else _common_names(reports)
        self._same_as: dict[_Key, _Key] = {}
        for rows in reports:
            for name, scope, alias, *_ in rows:
                if alias and (key := self._key(rows, scope, name)) != self._root(("", alias)):
                    self._same_as[key] = self._root(("", alias))

        self.values: list[float] = []
        self._spans: dict[_Key, range] = {}
        for rows in reports:
            for name, scope, _, experts, known in rows:
                new = range(len(self.values), len(self.values) + experts)
                span = self._spans.setdefault(self._key(rows, scope, name), new)
                self.values += [0.0] * (span.stop - len(self.values))
                if len(span) != experts:
                    raise ValueError(
                        f"Parameter '{name}' stacks {experts} expert(s) on one rank, and "
                        f"{len(span)} on another that shares it. Mark it alike on all."
                    )
                for slot, value in zip(span, known or (), strict=False):
                    self.values[slot] = self.values[slot] or value
        rows = next(each for each in reports if each == own)
        self.spans = {n: self._spans[self._key(rows, e.scope, n)] for n, e in entries.items()}

    def span_in(self, scope: str, name: str) -> range:
        """The slots of what other ranks hold under that name."""
        if (key := self._root((scope, name))) not in self._spans:
            raise ValueError(
                f"Other ranks hold experts of '{name}', but list none under that name. Give every "
                "rank's parameters the same names."
            )
        return self._spans[key]

    def _key(self, rows: list[Any], scope: str, name: str) -> _Key:
        return self._root((scope, self._names.get((id(rows), scope, name), name)))

    def _root(self, key: _Key) -> _Key:
        while key in self._same_as:
            key = self._same_as[key]
        return key


def _common_names(reports: list[Any]) -> dict[tuple[int, str, str], str]:
    """The shared names, where they differ, by the id of a report, a scope and the own name."""
    by_scope: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for rows in reports:
        for name, scope, *_ in rows:
            by_scope[scope][id(rows)].append(name)
    common: dict[tuple[int, str, str], str] = {}
    for scope, lists in by_scope.items():
        longest = max(lists.values(), key=len)
        for report, names in lists.items():
            if not (others := set(names) - set(longest)):
                continue
            if len(names) != len(longest):
                raise ValueError(
                    f"One rank has a parameter '{min(others)}' that another with the same layers "
                    "lacks. Give them the same parameters, by name or in the same order."
                )
            common |= {(report, scope, a): b for a, b in zip(names, longest, strict=True)}
    return common

"""Deals out among the ranks what several of them hold, and refuses copies that differ.

Ranks tell only the holders of the same weights what they have, and most have the same, which then
travels as one digest. So nothing rests on a guess of how a wrapper has dealt out the state.
"""

from collections.abc import Collection, Iterable
from math import prod

from paddle_moe import _checks
from paddle_moe.checkpoint.holdings import Entry
from paddle_moe.comm import collectives
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.spec import SUM_AXES

Claims = dict[str, str]  # fingerprints, by key
Heard = list[tuple[list[int], Claims]]  # each distinct one, after the ranks that make it


def own_entries(entries: Collection[Entry], layout: Layout, may_differ: set[str]) -> list[Entry]:
    """Those that this rank writes. Every rank must call it."""
    groups = {axis: layout.groups[axis] for axis in SUM_AXES if layout.groups[axis].nranks > 1}
    with collectives.patiently(layout.world):
        shared = [each for each in entries if each.shared_over in groups]
        prints = {e.key: "" if e.key in may_differ else e.fingerprint() for e in shared}
    writers: dict[str, int] = {}
    differing: list[str] = []
    for axis, group in groups.items():
        own = [each for each in shared if each.shared_over == axis]
        heard = [collectives.all_gather_distinct(each, group) for each in claims_of(own, prints)]
        writers |= deal(own, heard, may_differ, differing)
    error = ValueError(
        "Ranks that should hold copies of a tensor have different values, of which a checkpoint "
        f"would keep only one. {_checks.listing(differing=differing)} Seed all ranks alike, and "
        "cut weights with shard_model or split_parameter. Make a buffer that each rank has for "
        "itself persistable=False."
    )
    collectives.raise_together(error if differing else None, layout.world)
    return [each for each in entries if writers.get(each.key, layout.rank) == layout.rank]


def claims_of(entries: list[Entry], prints: Claims) -> tuple[Claims, Claims]:
    """What is newest here, and all weights. Under ZeRO, only the first differs between ranks."""
    newest = {each.key: prints[each.key] for each in entries if each.is_newest}
    return newest, {each.key: prints[each.key] for each in entries if each.key.startswith("model/")}


def deal(
    entries: list[Entry], heard: Iterable[Heard], may_differ: set[str], differing: list[str]
) -> dict[str, int]:
    """Each entry's writer, in turns from the largest down. It adds to `differing`."""
    holders: dict[str, tuple[list[int], str]] = {}
    for variants in heard:
        settled = set(holders)
        for ranks, claims in variants:
            for key in claims.keys() - settled:
                if holders.setdefault(key, (ranks, claims[key]))[1] != claims[key]:
                    differing.append(key)
    differing[:] = sorted(set(differing))
    writers, turns = {}, dict[int, int]()
    for entry in sorted(entries, key=lambda each: (-prod(each.whole_shape), each.key)):
        ranks = holders[entry.key][0]
        turn = turns[id(ranks)] = turns.get(id(ranks), -1) + 1
        writers[entry.key] = ranks[0 if entry.key in may_differ else turn % len(ranks)]
    return writers

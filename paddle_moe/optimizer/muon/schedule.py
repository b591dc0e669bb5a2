"""Decides which rank orthogonalises which matrix, and in which round, without communication.

Each matrix has one owner among the ranks that hold a piece or a replica of it. In a round, a rank
owns up to 128 M elements on a GPU and 4 M on a CPU, or one larger matrix, and matrices of one shape
share their matmuls. A round has two all-to-alls at most, and a step has one small exchange between
the hosts.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

import numpy as np

from paddle_moe.layout.grid import Ranks
from paddle_moe.optimizer.muon.pieces import Matrix, MuonWeight

Assignment = list[tuple[int, Matrix]]  # the matrices of a round, each after its owner
# A rank that has replicas takes part in many others' matrices.
HELD_PER_OWNED = 8


def teams_of(weights: list[MuonWeight], world_size: int) -> list[Ranks]:
    """The sets of ranks that have weights in common: the stages, unless ties join some."""
    teams = {rank: frozenset([rank]) for rank in range(world_size)}
    for ranks in {tuple(each.numbers) for each in weights}:
        joined = frozenset[int]().union(*{teams[rank] for rank in ranks})
        teams.update(dict.fromkeys(joined, joined))
    return sorted(tuple(sorted(each)) for each in set(teams.values()))


def cost_of(shape: tuple[int, int]) -> int:
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def owners_of(matrices: list[Matrix]) -> Assignment:
    """Spreads the work evenly, and within that leaves a matrix where most of its state is."""
    alike: dict[tuple[Ranks, tuple[int, int]], list[Matrix]] = defaultdict(list)
    ranks_of = {weight: tuple(weight.numbers) for weight in {each.weight for each in matrices}}
    for each in matrices:
        alike[ranks_of[each.weight], each.shape].append(each)
    loads, found = Counter[int](), []
    # Those with the fewest ranks to choose from come first, and then the largest.
    for ranks, shape in sorted(alike, key=lambda key: (len(key[0]), -cost_of(key[1]), key)):
        idlest, quotas = sorted((loads[rank], rank) for rank in ranks), Counter[int]()
        for _ in alike[ranks, shape]:
            rank = idlest[0][1]
            quotas[rank] += 1
            loads[rank] += cost_of(shape)
            heapq.heapreplace(idlest, (loads[rank], rank))
        others = []
        for each in alike[ranks, shape]:
            nearest = max(each.pieces, key=lambda piece: piece.size).ranks
            if quotas[rank := max(nearest, key=quotas.__getitem__)]:
                quotas[rank] -= 1
                found.append((rank, each))
            else:
                others.append(each)
        found += zip(quotas.elements(), others, strict=True)
    return found


def rounds_of(owned: Assignment, budget: int, world_size: int) -> Iterator[Assignment]:
    """Rounds in which a rank works out `budget` elements at most, or one matrix of the largest."""
    budget = max([budget, *(each.size for _, each in owned)])
    by_types: dict[tuple[str, str], dict[int, deque[Matrix]]] = defaultdict(dict)
    for rank, each in sorted(owned, key=lambda pair: batch_key(pair[1])):
        by_types[each.weight.form.types].setdefault(rank, deque()).append(each)
    for queues in by_types.values():
        while any(queues.values()):
            yield _next_round(queues, budget, world_size)


def batch_key(matrix: Matrix) -> tuple[int, tuple[int, int], int]:
    return -cost_of(matrix.shape), matrix.shape, matrix.weight.form.recipe


def _next_round(queues: dict[int, deque[Matrix]], budget: int, world_size: int) -> Assignment:
    assignment: Assignment = []
    owned, held = Counter[int](), np.zeros(world_size, np.int64)

    def takes_one(rank: int) -> bool:
        if not queues[rank] or owned[rank] + (matrix := queues[rank][0]).size > budget:
            return False
        holders = [(list(piece.ranks), piece.size) for piece in matrix.pieces]
        if any(held[ranks].max() + size > HELD_PER_OWNED * budget for ranks, size in holders):
            return False
        for ranks, size in holders:
            held[ranks] += size
        owned[rank] += matrix.size
        assignment.append((rank, queues[rank].popleft()))
        return True

    waiting = sorted(queues, key=lambda rank: (-len(queues[rank]), rank))
    while waiting:
        waiting = list(filter(takes_one, waiting))
    return assignment

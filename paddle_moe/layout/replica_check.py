"""Provides the two checks that replicas are equal.

`WeightChecksum` rides in one of a step's own collectives, and only says that something differs.
`find_diverged` compares given values by the parallel plan, and names the parameters.

The checksum samples 32 elements of every weight, or of up to 256 weights at even distances where
there are more. It travels in the reducer's handshake or in the norm's all-reduce, and only if it is
off do the ranks exchange the samples. It covers the ranks that sum a gradient, and weights that are
tied across stages. Tensor-parallel replicas that diverge show in their gradients instead. A clip
that is called without an optimizer raises only for weights that it has seen equal.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe._paddle.runtime import without_auto_cast
from paddle_moe._paddle.tensors import (
    HALF_TYPES,
    contiguous,
    device_of,
    flat_view,
    has_float_values,
    on_device,
    to_numpy,
    uninitialised,
)
from paddle_moe.comm import collectives
from paddle_moe.layout.grid import Ranks
from paddle_moe.layout.layout import Layout, require_layout
from paddle_moe.layout.names import named
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.layout.topology import Topology, topology_of

# Of sums of squares. Atomic adds on a GPU make the gradients of replicas differ in their last bits.
TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
# A gradient with less than this share of all squares may be nothing but rounding.
NOISE = {TOLERANCE: 1e-12, HALF_TOLERANCE: 1e-6}
REMEDY = (
    "If the weight is sharded over tp, set is_distributed=True, or is_expert=True if it is an "
    "expert's. If each rank applies it to its own heads or tokens, set sequence_parallel=True."
)

_MOST_SAMPLED = 256  # weights with the same replicas, at even distances
_SAMPLE = 32  # elements of each weight
# Of the mean distance between two samples. An optimizer whose kernels add atomically leaves
# replicas a rounding apart, and that now and then flips one bit of a 16-bit weight.
_SAMPLE_TOLERANCES = {TOLERANCE: 1e-4, HALF_TOLERANCE: 2e-3}
_EQUAL_SUMS = 1e-13  # the rounding of the checksum's own additions


class Comparison(NamedTuple):
    """Holds this rank's values for one parameter, and the ranks to compare them with."""

    values: Sequence[float]
    replicas: tuple[Ranks, ...]  # the ranks of one replica add up their values, as under ZeRO
    tolerance: float = 0.0  # of the distance, relative to the values' size
    floor: float = 0.0  # smaller values are not compared


class Divergence(NamedTuple):
    """Names a parameter whose replicas differ."""

    name: str
    ranks: list[int]  # two whose values differ
    is_between_stages: bool


def find_diverged(
    plan: ParallelPlan, comparisons: Mapping[int, Comparison], missing_is_zero: bool = True
) -> list[Divergence]:
    """Returns the parameters whose replicas differ. Every rank calls it, and gets the same list.

    Each replica is compared with the next. If all are within the next, all around, they agree.
    """
    by_rank = plan.gather({position: list(each.values) for position, each in comparisons.items()})
    rank, stage, found = plan.topology.rank, set(plan.topology.peers("stage")), []
    for position, (_, replicas, tolerance, floor) in comparisons.items():
        at = next((at for at, ranks in enumerate(replicas) if rank in ranks), None)
        if at is None:
            continue
        pair, key = (replicas[at], replicas[(at + 1) % len(replicas)]), plan.keys[position]
        ours, theirs = ([by_rank[r][key] for r in ranks if key in by_rank[r]] for ranks in pair)
        if (
            ours != theirs
            and (theirs or missing_is_zero)
            and _differ(ours, theirs, tolerance, floor)
        ):
            ranks = sorted(each[0] for each in pair)
            found.append((plan.specs[position].name, ranks, pair[1][0] not in stage))
    heard = collectives.all_gather_distinct(found, plan.group)
    return [Divergence(*each) for _, theirs in heard for each in theirs]


def _differ(
    ours: list[list[float]], theirs: list[list[float]], tolerance: float, floor: float
) -> bool:
    if len({len(each) for each in ours + theirs}) > 1:
        return True
    own, other = (np.nan_to_num(np.sum(each, axis=0)) for each in (ours, theirs))
    with np.errstate(over="ignore"):
        size = max(np.abs(own).sum(), np.abs(other).sum())
        return bool(size > floor and np.abs(own - other).sum() > tolerance * size)


def check_replicas(parameters: Iterable[Tensor], layout: Layout) -> list[str]:
    """Finds the parameters whose replicas differ in any bit. Every rank must call it.

    Replicas are the ranks' copies of one weight. It compares their checksums, which it makes on the
    device and then waits for.

    Args:
        parameters: A model, or its parameters with or without their names.
        layout: The parallel layout, which says which ranks hold replicas.

    Returns:
        The sorted names of those parameters, the same on every rank.

    Raises:
        ValueError: A tied weight is frozen on only some pipeline stages, or does not have
            `is_firstly_shared=True` on exactly one.
    """
    require_layout(layout)
    with collectives.patiently(layout.world):
        listed = named(parameters)
        specs = [replace(spec_of(parameter), name=name) for name, parameter in listed]
        holders = [layout.grid.holders(layout.rank, spec) for spec in specs]
        shared = [at for at, spec in enumerate(specs) if spec.is_tied or len(holders[at]) > 1]
        digests = {at: _digest(listed[at][1]) for at in shared}
    plan = ParallelPlan(specs, topology_of(layout))
    if layout.pp > 1:
        plan.require_valid_ties(plan.ties)
    own = {at: Comparison(each, plan.replicas(at, holders[at])) for at, each in digests.items()}
    return sorted({each.name for each in find_diverged(plan, own)})


def tolerance_for(*tensors: Tensor | None) -> float:
    """The tolerance for the types of a parameter and its gradient."""
    is_half = any(getattr(each, "dtype", None) in HALF_TYPES for each in tensors)
    return HALF_TOLERANCE if is_half else TOLERANCE


def fingerprint_of(tensor: Tensor) -> int:
    """A hash of the bits of a dense tensor of floats. It waits for the device."""
    return int(ops.Fingerprint(contiguous(tensor)))


def squares_of(tensors: Sequence[Tensor | None]) -> list[float]:
    """Each tensor's sum of squares, or 0 if it has no float values. It waits for the devices."""
    squares = np.zeros(len(tensors))
    by_device: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for position, each in enumerate(tensors):
        if has_float_values(each):
            by_device[device_of(each)][position] = each
    for own in by_device.values():
        found = ops.squared_l2_norm(list(own.values()), per_tensor=True)
        squares[list(own)] = ops.Download(found).values()
    return list(squares.tolist())


def _digest(parameter: Tensor) -> list[float]:
    is_float = has_float_values(parameter)
    bits = fingerprint_of(parameter) if is_float else crc32(to_numpy(parameter).tobytes())
    return [bits, crc32(f"{parameter.dtype} {parameter.shape}".encode())]


@paddle.no_grad()
@without_auto_cast()
def broadcast_to_replicas(parameters: Iterable[Tensor], layout: Layout) -> None:
    """Gives every replica the values of the first."""
    for parameter in parameters:
        group = layout.groups[spec_of(parameter).replica_axis]
        if group.nranks > 1:
            paddle.assign(collectives.broadcast(parameter.detach(), group), parameter.detach())


def divergence_message(found: Divergence) -> str:
    if found.is_between_stages:
        return (
            f"The replicas of the tied parameter '{found.name}' differ between the stages of ranks "
            f"{found.ranks}. Set or load it on all of them, and give all one rate."
        )
    return (
        f"Parameter '{found.name}' has come to differ between ranks {found.ranks[0]} and "
        f"{found.ranks[1]}, which should hold replicas of it. Load weights and state on every "
        "rank, and give all the same learning rate. Then go on from a checkpoint."
    )


def differing_rates(rates: Mapping[int, float], topology: Topology) -> str:
    """Returns an error message if the learning rates, by rank, differ within a pipeline stage."""
    for rank, rate in rates.items():
        if rate != rates[first := topology.peers("stage", rank)[0]]:
            return (
                f"The learning rate is {rates[first]} on rank {first}, but {rate} on rank {rank}, "
                "so the update would depend on the layout. Call set_lr, and step the scheduler, "
                "alike on all ranks."
            )
    return ""


class _Sampler(NamedTuple):
    """Copies the samples of the weights that have one coefficient and one device."""

    coefficient: float
    device: int
    spans: list[tuple[int, int, int, int]]  # position, first element, size, and offset in a buffer
    route: ops.Route


class Samples(NamedTuple):
    """Holds one step's weight samples until they are checked, as the step changes the weights."""

    specs: list[Spec]
    tolerances: list[float]
    buffers: list[tuple[_Sampler, Tensor]]


class WeightChecksum:
    """Computes two numbers whose sums over all ranks are equal while the replicas' weights are.

    Each rank takes the sum of squares of a sample of every weight, times a coefficient. The
    coefficients of a weight's replicas add up to 0, and the two numbers are the two signs' parts.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.follow([], [])
        self._harmless = 0.0  # a difference of the two sums that has proved to be one of rounding

    def follows(self, parameters: list[Tensor]) -> bool:
        return self._parameters.changes(parameters) is not None

    def follow(
        self, parameters: list[Tensor], specs: list[Spec], stages: Mapping[int, int] | None = None
    ) -> None:
        """Chooses the samples. A tie spans two stages, unless `stages` says otherwise."""
        self._parameters, self._specs = ops.ParameterList(parameters), specs
        self._has_matched, topology = False, self._topology
        spans: dict[tuple[float, int], list[tuple[int, int, int, int]]] = defaultdict(list)
        by_replicas: dict[Ranks | None, list[int]] = defaultdict(list)
        for position, (parameter, spec) in enumerate(zip(parameters, specs, strict=True)):
            if has_float_values(parameter) and parameter.is_contiguous() and not spec.frozen:
                by_replicas[None if spec.is_tied else topology.reduced_over(spec)].append(position)
        for position in (
            at for e in by_replicas.values() for at in e[:: len(e) // _MOST_SAMPLED + 1]
        ):
            spec, ranks = specs[position], topology.reduced_over(specs[position])
            coefficient: float = 1 - len(ranks) if topology.rank == ranks[0] else 1
            if spec.is_tied and len(topology.peers("pp")) > 1:  # at a scale that cancels no other
                later_copies = (stages or {}).get(position, 2) - 1
                coefficient += 0.375 * (-later_copies if spec.first_copy else 1)
            if coefficient and (size := math.prod(spec.local_shape)):
                own, count = spans[coefficient, device_of(parameters[position])], min(size, _SAMPLE)
                offset = own[-1][3] + own[-1][2] if own else 0
                own.append((position, (size - count) // 16 * 8, count, offset))
        self._tolerances = [_SAMPLE_TOLERANCES[tolerance_for(each)] for each in parameters]
        self._samplers = [
            _Sampler(*kind, own, ops.Route(self._parameters, ops.Part.WEIGHT, own))
            for kind, own in spans.items()
        ]

    def add_to(self, totals: Tensor, slot: int) -> Samples:
        """Adds this rank's two numbers to a float64 vector from `slot` on. It waits for nothing."""
        samples = Samples(self._specs, self._tolerances, [])
        for each in self._samplers:
            buffer = uninitialised(each.spans[-1][3] + each.spans[-1][2], "float64", each.device)
            try:
                each.route.pack(buffer)
            except ValueError:  # a weight has been freed, moved or resized
                self._follow_the_living({})
                break
            at = slot + (each.coefficient < 0)
            squares = on_device(ops.squared_l2_norm([buffer]), device_of(totals))
            target = flat_view(totals, range(at, at + 1))
            ops.copy_scale_add(squares, target, abs(each.coefficient), adds=True)
            samples.buffers.append((each, buffer))
        return samples

    def find_problem(self, sums: Sequence[float], samples: Samples, must_match: bool = True) -> str:
        """Takes the two sums over all ranks, and returns an error message if replicas diverged.

        Without `must_match`, weights that were never seen to be equal may differ.
        """
        if (difference := abs(sums[0] - sums[1])) <= _EQUAL_SUMS * sums[0]:
            self._has_matched, self._harmless = True, 0.0
        if difference <= _EQUAL_SUMS * sums[0] + 4 * self._harmless:
            return ""
        plan, own = ParallelPlan(samples.specs, self._topology), {}
        for sampler, buffer in samples.buffers if must_match or self._has_matched else ():
            values = ops.Download(buffer).values()
            for at, _, size, offset in sampler.spans:
                replicas = plan.replicas(at, self._topology.reduced_over(samples.specs[at]))
                if self._specs is not samples.specs or self._parameters[at] is not None:
                    own[at] = Comparison(
                        values[offset : offset + size], replicas, samples.tolerances[at]
                    )
        if found := find_diverged(plan, own, missing_is_zero=False):
            return divergence_message(found[0])
        self._harmless = difference  # or every step would make these collectives
        stages = {tie.position: len(tie.copies) for tie in plan.ties if tie.first_copies == 1}
        if self._specs is samples.specs and max(stages.values(), default=0) > 2:
            self._follow_the_living(stages)
        return ""

    def _follow_the_living(self, stages: Mapping[Any, int]) -> None:
        living = [at for at in range(len(self._specs)) if self._parameters[at] is not None]
        parameters, old = [self._parameters[at] for at in living], self._specs
        specs = [replace(old[at], local_shape=tuple(self._parameters[at].shape)) for at in living]
        self.follow(parameters, specs, {new: stages.get(at, 2) for new, at in enumerate(living)})

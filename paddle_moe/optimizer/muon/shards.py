"""Describes this rank's shards of Muon's weights, for the other ranks."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import paddle
from paddle import Tensor
from paddle.distributed import get_world_size

from paddle_moe import ops
from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import HALF_TYPES, device_of
from paddle_moe.clip.base import clips_inside
from paddle_moe.clip.context import Gradients, StepContext
from paddle_moe.clip.options import ClipOptions
from paddle_moe.layout import muon_rules, records
from paddle_moe.layout.shard import Parts, Range, Shard
from paddle_moe.layout.spec import Spec, spec_of
from paddle_moe.layout.topology import ByGrid, find_topology
from paddle_moe.optimizer.muon.choice import RuleChoice
from paddle_moe.optimizer.muon.rule import NewtonSchulzOptions
from paddle_moe.optimizer.step_inputs import StepInputs


class WeightFormat(NamedTuple):
    """Holds what all ranks with a shard of one weight must agree on."""

    shape: tuple[int, ...]  # experts, rows and columns of the whole
    parts: Parts
    by_head: bool
    recipe: int  # a checksum
    types: tuple[str, str]  # of the momentum's arithmetic, and of the matmuls


class WeightShard(NamedTuple):
    """Describes one rank's shard of one of Muon's weights."""

    name: str
    number: int  # -1 for a tied weight that takes AdamW here
    form: WeightFormat
    ranges: tuple[tuple[Range, ...], ...]  # of its shard, on those three axes
    local_shape: tuple[int, ...]
    span: Range  # the elements of that whose state is on this rank

    @classmethod
    def decoded(cls, listed: list[Any]) -> "WeightShard":
        own = cls(*_frozen(listed))
        form = WeightFormat(*own.form)
        return own._replace(form=form._replace(parts=Parts(*form.parts)))


class ScopedShard(NamedTuple):
    """Holds a shard, with what the parallel plan needs to find the other ranks' shards of it."""

    spec: Spec
    scope: str
    weight_shard: WeightShard


class WeightSharing:
    """Says which ranks step a weight together: those with shards, or with reduced gradients.

    All that is needed of them is symmetric, so they come to the same `is_shared` without a word.
    """

    def __init__(self, inputs: StepInputs, context: StepContext, parameters: list[Tensor]) -> None:
        clips = (each for outer in inputs.by_clip for each in clips_inside(outer))
        own = self.options = next((each.grad_norm.options for each in clips), ClipOptions())
        known, fleet = (
            partial(Gradients([], ops.Source.PARAMETERS).known_parameters, context),
            context.callers.fleet,
        )
        told = context.layout, context.are_partitions
        topology = self.topology = find_topology(known, own.layout, own.moe_group, None, *told)
        self._reduces_all = bool(context.layout or fleet.dp_ranks or fleet.zero_ranks)
        needs_others = len(topology.peers("pp")) > 1 or any(
            self._is_reduced(each) or spec_of(each).split for each in parameters
        )
        knows_all = topology.group is not None and topology.group.nranks == get_world_size() > 1
        self.is_shared = knows_all and needs_others

    def _is_reduced(self, parameter: Tensor) -> bool:
        record = records.read(parameter)
        wrapped = record.data_parallel
        is_averaged = wrapped is not None and wrapped.nranks >= len(self.topology.peers("dp"))
        return self._reduces_all or is_averaged or record.reduction is not None

    def scope(self, parameter: Tensor, spec: Spec) -> str:
        topology, rank = self.topology, self.topology.rank
        stage, _, within = topology.scope(spec).partition(":")
        # Some trainers spread experts over the data-parallel ranks without telling fleet.
        has_expert_axis = len(topology.peers("ep")) > 1 or topology.layout is not None
        if not self._is_reduced(parameter) or (spec.no_sync and not has_expert_axis):
            replica = topology.peers("expert_dp" if spec.expert else "dp").index(rank)
            is_whole_expert = spec.expert and not spec.split and not spec.is_tied
            is_alone = is_whole_expert or not isinstance(topology, ByGrid)
            within += f", rank {rank}" if is_alone else f", replica {replica}"
        return f"{stage}:{within}"

    def shard(self, parameter: Tensor, spec: Spec) -> Shard:
        if spec.shard is not None or not spec.split or spec.expert_over_tp:
            return spec.shard or Shard.everything(parameter.shape)
        peers = self.topology.peers("expert_tp" if spec.expert else "tp")
        if len(peers) == 1 and (isinstance(self.topology, ByGrid) or get_world_size() == 1):
            return Shard.everything(parameter.shape)
        if spec.split_axis is None or len(peers) == 1:
            raise ValueError(
                f"Parameter '{spec.name}' has is_distributed=True, but nothing says which part of "
                "the whole it is, and Muon needs whole matrices. Shard it with fleet's layers or "
                'paddle_moe.sharding.split_parameter, or give its group "use_muon": False.'
            )
        rank = peers.index(self.topology.rank)
        return Shard.of_even_split(parameter.shape, spec.split_axis, spec.parts, len(peers), rank)


def shards_of(
    inputs: StepInputs, choice: RuleChoice, spans: Mapping[str, range], sharing: WeightSharing
) -> tuple[list[ScopedShard], dict[int, NewtonSchulzOptions]]:
    """This rank's shards, and the recipes by their checksums. `spans` are ZeRO's partitions."""
    stepped = choice.stepped()
    trained = [each for each in choice.finalized() if not each.parameter.stop_gradient]
    by_group = {id(group): NewtonSchulzOptions.of(inputs.option(group)) for group in inputs.groups}
    plain, found, recipes = NewtonSchulzOptions.of(inputs.option({})), [], {}
    knows_heads = any((spec_of(e.parameter).parts or Parts()).head_size for e in choice.known)
    for known in trained:
        whole = known.parameter
        if whole.ndim not in (2, 3) or (known.number < 0 and not spec_of(whole).is_tied):
            continue
        scope = sharing.scope(whole, spec := sharing.options.spec_of(whole))
        if known.number < 0:
            nothing = WeightFormat((), Parts(), False, 0, ("", ""))
            found.append(
                ScopedShard(spec, scope, WeightShard(spec.name, -1, nothing, (), (), (0, 0)))
            )
            continue
        given, group = stepped.get(whole.name, (None, {}))
        span = range(0) if given is None else spans.get(whole.name, range(math.prod(whole.shape)))
        if given is not None and given is not whole and whole.name not in spans:
            raise NotImplementedError(
                f"Muon is handed a ZeRO partition of '{spec.name}', and not told which. Use "
                "fleet's stage 1, or DistributedOptimizer."
            )
        recipe, shard = by_group.get(id(group), plain), sharing.shard(whole, spec)
        if recipe.by_head and not knows_heads and not spec.expert:
            raise ValueError(
                "muon_qkv_update_mode is 'split_head', but no weight says how large a head is. Use "
                "paddle_moe.sharding.declare_parts with head_size on those of q, k and v."
            )
        recipes[checksum := crc32(repr(recipe).encode())] = recipe
        lacking, parts = 3 - whole.ndim, muon_rules.parts_of(spec, shard.whole_shape[-1])
        shape, types = (1,) * lacking + shard.whole_shape, _types(whole, recipe)
        form = WeightFormat(shape, parts, recipe.by_head, checksum, types)
        ranges, local = (((0, 1),),) * lacking + shard.ranges, (1,) * lacking + tuple(whole.shape)
        weight_shard = WeightShard(
            spec.name, known.number, form, ranges, local, (span.start, span.stop)
        )
        found.append(ScopedShard(spec, scope, weight_shard))
    return found, recipes


def _types(weight: Tensor, recipe: NewtonSchulzOptions) -> tuple[str, str]:
    if weight.dtype == paddle.float64:
        return "float64", "float64"
    is_faster_in_half = weight.dtype in HALF_TYPES and device_of(weight) != HOST
    return "float32", recipe.matmul_dtype or ("float16" if is_faster_in_half else "float32")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value

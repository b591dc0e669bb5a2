"""Lists a model's tensors for a checkpoint, with their names, their ties and this rank's shards."""

from dataclasses import dataclass
from itertools import chain

from paddle import Tensor, nn

from paddle_moe._paddle.declarations import batch_statistics
from paddle_moe.comm import collectives
from paddle_moe.layout.expert_lists import stored_name
from paddle_moe.layout.layout import Layout
from paddle_moe.layout.names import live_entries
from paddle_moe.layout.plan import ParallelPlan
from paddle_moe.layout.shard import Shard
from paddle_moe.layout.spec import spec_of
from paddle_moe.layout.topology import topology_of
from paddle_moe.sharding.gather import has_unknown_order, known_shard

ON_STAGE = " on stage "


@dataclass
class ModelTensor:
    """Describes a parameter or a buffer: all its names, and this rank's shard of it."""

    names: list[str]  # this rank's come first
    tensor: Tensor
    shard: Shard
    unknown_order: int = 0  # the tp at which it is sharded, if its whole may be out of order
    is_tied_to_another_stage: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


def weights_of(model: nn.Layer, layout: Layout) -> list[ModelTensor]:
    weights: dict[int, ModelTensor] = {}
    for name, tensor in live_entries(model).items():
        if id(tensor) not in weights:
            shard = known_shard(name, tensor, layout, takes_any_order=True)
            weights[id(tensor)] = ModelTensor(
                [], tensor, shard, layout.tp * has_unknown_order(tensor, layout)
            )
        weights[id(tensor)].names.append(stored_name(name, tensor))
    return list(weights.values())


def add_names_on_other_stages(weights: list[ModelTensor], layout: Layout) -> None:
    if layout.pp == 1:
        return
    tied = [each for each in weights if spec_of(each.tensor).is_tied]
    specs, names = [spec_of(each.tensor) for each in tied], [each.names for each in tied]
    for tie in ParallelPlan(specs, topology_of(layout), details=names).ties:
        if tie.position is not None and tie.first_copies == 1:  # or it may stand for several ties
            weight, theirs = tied[tie.position], (each.details for each in tie.copies.values())
            weight.is_tied_to_another_stage = len(tie.copies) > 1
            weight.names = list(dict.fromkeys(chain(weight.names, *theirs)))
    # Fleet builds a shared layer on each of its stages, under one name, and ties only a part of it.
    shared = (each for each in weights if each.name.startswith("shared_layers."))
    untied = [each for each in shared if not spec_of(each.tensor).is_tied]
    stages = collectives.all_gather_json([each.name for each in untied], layout.pp_group)
    for each in untied:
        if any(each.name in names for names in stages[: layout.pp_rank]):
            each.names = [f"{each.name}{ON_STAGE}{layout.pp_rank}"]


def running_statistics(model: nn.Layer, weights: list[ModelTensor]) -> list[str]:
    """The statistics of batch norms, which differ between ranks and which training never reads."""
    layers = model.sublayers(include_self=True)
    ids = {id(each) for layer in layers for each in batch_statistics(layer)}
    return [each.name for each in weights if id(each.tensor) in ids]

"""The marks of PaddleFormers' MoE layers, as those layers set them.

Their dispatch needs CUDA, so the loss is a sum of the weights, and every gradient is 1.
"""

import math
import sys
from types import SimpleNamespace

import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_moe as pm
from support import ranks
from support.trainers import with_paddleformers

pytestmark = [*with_paddleformers, pytest.mark.ranks(4, "trainer")]


@pytest.fixture(autouse=True)
def without_gpu_kernels(monkeypatch):
    """The layers import a package that is built for GPUs only."""
    kernels = SimpleNamespace(is_deep_ep_available=lambda: False)
    monkeypatch.setitem(sys.modules, "paddlefleet_ops", kernels)


def init_fleet(**degrees):
    """Fleet seeds each rank in its own way, and replicas must start equal."""
    ranks.init_fleet(**degrees)
    paddle.seed(0)


def counted(layer, clip, wrap=lambda optimizer: optimizer):
    """How many elements the clip has counted under each label."""
    optimizer = wrap(pm.optimizer.SGD(1.0, layer.parameters(), grad_clip=clip))
    sum(each.sum() for each in layer.parameters()).backward()
    optimizer.step()
    return {label: round(norm**2, 3) for label, norm in clip.norms.items() if norm}


def expert():
    return nn.Linear(3, 3, bias_attr=False)


def gate():
    made = nn.Linear(3, 4, bias_attr=False)
    made.config = None
    return made


def test_experts_over_the_data_parallel_group():
    from paddleformers.transformers.moe_layer import MoELayer

    init_fleet(dp_degree=4)
    layer = MoELayer(None, 8, expert, {}, gate(), moe_group="data")
    clip = pm.ClipGradByGlobalNorm(math.inf, moe_group=layer.moe_group, verify=True)
    assert counted(layer, clip) == {"gate": 12, "expert": 8 * 9}
    with pytest.raises(ValueError, match="has no_sync=True, but fleet has ep_degree=1"):
        counted(layer, pm.ClipGradByGlobalNorm(math.inf))


def test_experts_over_the_tensor_parallel_group():
    from paddleformers.nn.moe.moe_alltoall_layer import MOEAlltoAllLayer

    init_fleet(mp_degree=2, dp_degree=2)
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    replicated = gate()
    paddle.seed(1 + group.rank)  # each rank of the group holds other experts
    layer = MOEAlltoAllLayer(replicated, nn.LayerList([expert(), expert()]), 0, group=group)
    clip = pm.ClipGradByGlobalNorm(math.inf, verify=True)
    assert counted(layer, clip, fleet.distributed_optimizer) == {"gate": 12, "expert": 4 * 9}


def test_experts_that_every_rank_holds():
    from paddleformers.nn.moe.moe_alltoall_layer import MOEAlltoAllLayer

    init_fleet(sharding_degree=4)
    alone = paddle.distributed.communication.group.Group(0, None, [0])  # its moe_group="dummy"
    layer = MOEAlltoAllLayer(gate(), nn.LayerList([expert(), expert()]), 0, group=alone)
    clip = pm.ClipGradByGlobalNorm(math.inf, verify=True)
    assert counted(layer, clip, fleet.distributed_optimizer) == {"gate": 12, "dense": 2 * 9}


@pytest.mark.parametrize("tp", [1, 2])
def test_deep_ep_experts_under_fleets_ep_degree_and_split_param(tp, monkeypatch):
    from paddleformers.nn.moe_deepep.modular_moe_layer import ModularMoELayer
    from paddleformers.transformers import PretrainedConfig

    # The layer makes sure that it can dispatch, though it is never called here.
    monkeypatch.setattr("paddleformers.transformers.token_dispatcher.fused_dispatch", print)
    order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
    degrees = {"mp_degree": tp, "sharding_degree": 4 // tp, "ep_degree": 2}
    init_fleet(split_param=True, moe_sharding_degree=2, order=order, **degrees)
    sizes = {"hidden_size": 3, "moe_intermediate_size": 3, "num_shared_experts": 0}
    layer = ModularMoELayer(
        **sizes,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        expert_activation="silu",
        moe_config={},
        model_type="qwen3_moe",
        expert_class=lambda **_: expert(),
        transpose_gate_weight=False,
        pretrained_config=PretrainedConfig(tensor_model_parallel_size=tp),
    )
    clip = pm.ClipGradByGlobalNorm(math.inf, verify=True)
    assert counted(layer, clip, fleet.distributed_optimizer) == {"dense": 12, "expert": 4 * 9}

"""The clip's layout beside fleet's topology and wrappers."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe._paddle.callers import find_callers
from support.models import one_process_norm, run_backward, tiny_gpt2
from support.ranks import init_fleet
from support.tensors import parameter

pytestmark = pytest.mark.ranks(4, "fleet")
Clip = pm.ClipGradByGlobalNorm


@pytest.mark.parametrize(
    ("fleets", "given", "message"),
    [
        ({"sharding_degree": 2, "dp_degree": 2}, {}, "sharding=1, but fleet has sharding=2"),
        ({"mp_degree": 2, "dp_degree": 2}, {"tp": 4}, "tp=4, but fleet has tp=2"),
        ({"pp_degree": 2, "dp_degree": 2}, {"pp": 2}, r"the pp ranks \[., .\], but fleet has"),
        ({"sharding_degree": 4}, {"ep": 2, "sharding": 4}, "overwrite one rank's experts"),
        ({"sharding_degree": 4}, None, "moe_group says nothing"),
    ],
)
def test_a_layout_that_is_not_fleets(fleets, given, message):
    init_fleet(**fleets)
    where = {"moe_group": dist.get_group(0)} if given is None else {"layout": pm.Layout(**given)}
    weight = parameter([3, 4])
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=Clip(1, **where))
    with pytest.raises(ValueError, match=message):
        fleet.distributed_optimizer(optimizer).step()
    assert weight.tolist() == [0, 0]


def test_a_layout_may_add_experts_to_fleets_but_no_other_cut():
    init_fleet(dp_degree=4)
    layout = pm.Layout(ep=2)
    model = fleet.distributed_model(pm.shard_model(tiny_gpt2(experts=4), layout))
    clip = Clip(1, layout=layout)
    optimizer = fleet.distributed_optimizer(
        pm.optimizer.SGD(0.1, model.parameters(), grad_clip=clip)
    )
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    optimizer.step()
    assert clip.last_norm == pytest.approx(one_process_norm(4), rel=1e-6)
    with pytest.raises(ValueError, match="DataParallel overwrites"):
        fleet.distributed_model(pm.shard_model(tiny_gpt2(), pm.Layout(tp=2)))


@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_fleets_optimizer_would_average_different_experts(optimizers):
    init_fleet(mp_degree=2, dp_degree=2)

    def step(**degrees):
        layout = pm.Layout(tp=2, **degrees)
        expert, clip = parameter([[3, 4][layout.ep_rank]], no_sync=True), Clip(1, layout=layout)
        fleet.distributed_optimizer(optimizers.SGD(1.0, [expert], grad_clip=clip)).step()
        return clip.last_norm

    assert step(ep=2, expert_tp=1) == 5  # whose data-parallel peers hold the same experts
    with pytest.raises(ValueError, match="fleet's optimizer takes the two for replicas"):
        step(ep=2)


def test_gradients_are_slices_only_inside_fleets_optimizer():
    init_fleet(sharding_degree=4)
    for wrap in (fleet.distributed_optimizer, lambda optimizer: optimizer):
        clip = Clip(1)
        wrap(pm.optimizer.SGD(1.0, [parameter([1]) for _ in range(4)], grad_clip=clip)).step()
        assert clip.last_norm == 2


@pytest.mark.parametrize("split_param", [False, True])
def test_paddle_still_has_the_wrappers_that_we_look_for(split_param):
    layout, seen = init_fleet(dp_degree=2, sharding_degree=2, split_param=split_param), []
    weight = parameter(weight=np.zeros(100))
    optimizer = paddle.optimizer.SGD(1.0, [weight])
    optimizer._grad_clip = lambda _: seen.append(find_callers().fleet) or []
    optimizer = fleet.distributed_optimizer(optimizer)
    weight.sum().backward()
    optimizer.step()
    [found] = seen
    assert found.zero_ranks == layout.sharding_group.ranks
    assert list(found.unsplit) == [weight.name] * split_param
    assert len(found.dp_ranks) == 2

"""Whole training runs, under what people wrap their optimizers in, against stock Paddle alone."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

import paddle_moe as pm
from support.ranks import counting_collectives, init_fleet, mine
from support.tensors import needs_paddle_3, pairs, parameter, tensor, values

in_fleet = pytest.mark.ranks(4, "fleet")
both_optimizers = pytest.mark.parametrize(
    "optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"]
)
LIMIT, STEPS = 0.7, 4


class Model(paddle.nn.Layer):
    """Its loss is a sum over the columns of `weight`, so that a rank may hold only some."""

    def __init__(self, shard=0, shards=1):
        super().__init__()
        random = np.random.default_rng(1)
        columns = np.split(random.normal(size=(4, 6)), shards, axis=1)[shard]
        self.weight = parameter(weight=columns, is_distributed=shards > 1)
        self.bias = parameter(weight=random.normal(size=4))
        self.scale = parameter(weight=random.normal(size=4))

    def forward(self, x):
        return (
            paddle.tanh(x @ self.weight).sum(1) + ((x * self.scale + self.bias) ** 2).sum(1)
        ).mean()


def train(model, optimizer, rank=0, ranks=1, accumulate=1):
    for step in range(STEPS):
        batch = np.split(np.random.default_rng(step).normal(size=(8, 4)), ranks)[rank]
        for part in np.split(batch, accumulate):
            (model(tensor(part)) / accumulate).backward()
        optimizer.step()
        optimizer.clear_grad()


def adamw(optimizers, parameters, clip):
    # A large epsilon, or Adam would hide a wrong factor.
    return optimizers.AdamW(0.1, epsilon=0.1, parameters=parameters, grad_clip=clip)


def assert_follows_one_process(model, shard=0, shards=1):
    alone = Model()
    train(alone, adamw(paddle.optimizer, alone.parameters(), paddle.nn.ClipGradByGlobalNorm(LIMIT)))
    expected = [
        np.split(values(alone.weight), shards, axis=1)[shard],
        values(alone.bias),
        values(alone.scale),
    ]
    for got, want in zip(model.parameters(), expected, strict=True):
        np.testing.assert_allclose(values(got), want, rtol=1e-5, atol=1e-6)


@both_optimizers
@pytest.mark.parametrize("grouped", [False, True])
def test_main_grad_with_accumulation(optimizers, grouped):
    model, clip = Model(), pm.ClipGradByGlobalNorm(LIMIT)
    wrapped = MixPrecisionLayer(model, dtype="bfloat16")
    parameters = (
        [{"params": [each]} for each in model.parameters()] if grouped else model.parameters()
    )
    train(
        wrapped,
        clip.attach(MixPrecisionOptimizer(adamw(optimizers, parameters, clip))),
        accumulate=2,
    )
    assert model.bias.grad is None
    assert_follows_one_process(model)


@pytest.mark.ranks(2)
@both_optimizers
def test_data_parallel_with_accumulation(optimizers):
    model = Model()
    optimizer = adamw(optimizers, model.parameters(), pm.ClipGradByGlobalNorm(LIMIT))
    train(paddle.DataParallel(model), optimizer, dist.get_rank(), 2, accumulate=2)
    assert_follows_one_process(model)


@in_fleet
@both_optimizers
@pytest.mark.parametrize("across", ["dp_degree", "sharding_degree"])
def test_fleets_hybrid_optimizer(optimizers, across):
    layout = init_fleet(mp_degree=2, **{across: 2})
    assert (layout.tp, layout.dp, layout.sharding) == (
        2,
        2,
        2 if across == "sharding_degree" else 1,
    )
    model = Model(layout.tp_rank, 2)
    optimizer = adamw(optimizers, model.parameters(), pm.ClipGradByGlobalNorm(LIMIT))
    train(model, fleet.distributed_optimizer(optimizer), layout.dp_rank, 2)
    assert_follows_one_process(model, layout.tp_rank, 2)


@in_fleet
@both_optimizers
def test_fleets_sharding_with_a_rank_that_gets_no_parameter(optimizers):
    layout, model = init_fleet(sharding_degree=4), Model()
    optimizer = adamw(optimizers, model.parameters(), pm.ClipGradByGlobalNorm(LIMIT))
    train(model, fleet.distributed_optimizer(optimizer), layout.dp_rank, 4)
    assert_follows_one_process(model)


@in_fleet
def test_fleets_pipeline_topology_takes_one_all_reduce():
    layout, clip = init_fleet(mp_degree=2, pp_degree=2), pm.ClipGradByGlobalNorm(7)
    tied = parameter([1], is_firstly_shared=layout.pp_rank == 0)
    shard = parameter([[2, 2, 2, 6][dist.get_rank()]], is_distributed=True)
    clip(pairs([tied, shard]))  # the first step talks more
    with counting_collectives() as calls:
        clip(pairs([tied, shard]))
    assert (calls, clip.last_norm) == (["all_reduce"], 7)


@in_fleet
def test_no_sync_experts_that_fleet_does_not_know_of_are_refused():
    init_fleet(dp_degree=4)
    with pytest.raises(ValueError, match="has no_sync=True, but fleet has ep_degree=1"):
        pm.ClipGradByGlobalNorm(1)(pairs([parameter([1], no_sync=True)]))


@in_fleet
@needs_paddle_3
def test_fleets_expert_topology():
    if not hasattr(fleet.base.topology, "EPHybridCommunicateGroup"):
        pytest.skip("this fleet has no expert parallelism")
    order = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
    layout = init_fleet(
        mp_degree=2, sharding_degree=2, ep_degree=2, moe_sharding_degree=2, order=order
    )
    assert (layout.tp, layout.ep, layout.expert_tp, layout.sharding) == (2, 2, 1, 2)
    clip = pm.ClipGradByGlobalNorm(1)
    expert = parameter([[1, 3, 5, 5][dist.get_rank()]], no_sync=True, is_distributed=True)
    clip(pairs([expert, parameter([[0, 2][layout.sharding_rank]])]))
    assert clip.last_norm == 8


@in_fleet
@needs_paddle_3
def test_the_slices_of_fleets_split_sharding_keep_their_parameters_marks():
    layout = init_fleet(pp_degree=2, sharding_degree=2, split_param=True)
    tied = parameter(weight=np.zeros(100), is_firstly_shared=layout.pp_rank == 0, is_norm=True)
    clip = pm.ClipGradByGlobalNorm(1)
    optimizer = fleet.distributed_optimizer(pm.optimizer.SGD(1.0, [tied], grad_clip=clip))
    tied.sum().backward()
    optimizer.step()
    assert clip.last_norm == clip.norms["norm"] == 10
    assert values(tied) == pytest.approx([-0.1] * 100)


class Transposing(paddle.nn.Layer):
    """Its gradient is strided."""

    def __init__(self):
        super().__init__()
        self.weight = parameter(weight=np.zeros((2, 3)))

    def forward(self, size):
        return (paddle.full([1, 3], size) @ self.weight.T).sum()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["fused", "attached", "bare"])
def test_a_weight_that_is_used_transposed_under_data_parallel(way):
    layer, clip = Transposing(), pm.ClipGradByGlobalNorm(np.inf)
    model, kind = paddle.DataParallel(layer), pm.optimizer if way == "fused" else paddle.optimizer
    optimizer = kind.SGD(1.0, layer.parameters(), grad_clip=clip)
    if way == "bare":
        model(mine(1.0, 3.0)).backward()
        with pytest.raises(ValueError, match=r"is strided.* clip.attach\(optimizer\)"):
            optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    if way != "fused":
        clip.attach(optimizer)
    for step in (1, 2):
        model(mine(1.0, 3.0)).backward()
        optimizer.step()
        optimizer.clear_grad()
        assert set(values(layer.weight).ravel()) == {-2 * step}


@in_fleet
@pytest.mark.parametrize("way", ["fused", "attached", "bare"])
def test_split_param_after_gradients_were_cleared_before_the_first_backward(way):
    layout, model = init_fleet(sharding_degree=4, split_param=True), Model()
    clip = pm.ClipGradByGlobalNorm(LIMIT)
    inner = adamw(pm.optimizer if way == "fused" else paddle.optimizer, model.parameters(), clip)
    optimizer = fleet.distributed_optimizer(inner)
    if way == "attached":
        clip.attach(optimizer)
    model.clear_gradients()
    if way == "bare":
        with pytest.raises((ValueError, RuntimeError), match="left the buffer|rank raised"):
            train(model, optimizer, layout.dp_rank, 4)
    else:
        train(model, optimizer, layout.dp_rank, 4)
        assert_follows_one_process(model)

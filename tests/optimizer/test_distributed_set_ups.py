"""What DistributedOptimizer wraps and works beside, and what it refuses to."""

import copy
import gc

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_moe as pm
from support.models import randomise
from support.ranks import init_fleet, mine
from support.tensors import backward, parameter, tensor, values
from support.zero import ONES, Job, distributed

two = pytest.mark.ranks(2)
Clip = pm.ClipGradByGlobalNorm


@two
@pytest.mark.filterwarnings("ignore:.*step skipped")
@pytest.mark.parametrize("overflows", ["a gradient", "a weight of another optimizer's"])
@pytest.mark.fake_gpu
def test_grad_scaler(make, overflows):
    job = make()
    scaler = paddle.amp.GradScaler(init_loss_scaling=16)
    for is_bad, moved in [(mine(False, True), 0), (False, 1)]:
        job.backward(np.inf if is_bad and overflows == "a gradient" else 8)
        if overflows != "a gradient":
            scaler.unscale_(job.optimizer)
            scaler.unscale_(paddle.optimizer.SGD(1.0, [parameter([np.inf if is_bad else 1])]))
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.clear_grad()
        assert scaler.state_dict()["scale"] == 8 and job.moved() == [moved] * 4


@two
def test_with_sync_gradients_as_well(layout, timing):
    weight = parameter(weight=0 * ONES, is_expert=True)
    made = layout()
    optimizer = distributed([weight], made)
    for _ in range(3):
        backward(weight, ONES)
        pm.sync_gradients([weight], made)
        optimizer.step()
        optimizer.clear_grad()
    assert set(weight.tolist()) == {-3 / made.ep}


@two
@pytest.mark.parametrize("sharding", [1, 2])
def test_inside_data_parallel(sharding, timing):
    model = paddle.DataParallel(nn.Linear(1, 400, nn.initializer.Constant(0)))
    optimizer = distributed(model.parameters(), pm.Layout(sharding=sharding))
    for _ in range(3):
        model(tensor([[mine(1, 3)]])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert set(values(model.parameters()[0]).ravel()) == {-6}


@two
def test_with_paddles_main_grad_hooks(layout, timing):
    job = Job(layout(), wrap=MixPrecisionLayer)
    with job.optimizer.no_sync():
        job.backward(1)
    job.backward(2)
    job.step()
    assert job.moved() == [3] * 4


@pytest.mark.ranks(2, "fleet")
def test_under_fleet_it_steps_alone_and_refuses_to_be_wrapped():
    init_fleet(dp_degree=2)
    assert Job(pm.Layout(sharding=2), clip=Clip(1)).moved() == [0] * 4
    layout = init_fleet(sharding_degree=2)
    job = Job(layout, clip=Clip(np.inf))
    job.backward(1)
    job.step()
    assert job.moved() == [1] * 4
    with pytest.raises(
        (TypeError, ValueError), match="_apply_optimize|fleet.distributed_optimizer"
    ):
        fleet.distributed_optimizer(job.optimizer).step()


@two
def test_what_is_refused_when_it_is_made():
    layout, weight = pm.Layout(sharding=2), parameter(ONES)
    for clip, message in [
        (Clip(1, layout=pm.Layout()), "The clip goes by Layout"),
        (Clip(1, moe_group=layout.world), "The clip goes by a moe_group"),
    ]:
        with pytest.raises(ValueError, match=message):
            distributed([weight], layout, clip=clip)
    with pytest.raises(TypeError, match="ClipGradByGlobalNorm would see only this rank's part"):
        distributed([weight], layout, clip=nn.ClipGradByGlobalNorm(1))
    with pytest.raises(TypeError, match="must be a paddle_moe.optimizer.AdamW, Adam, SGD or Muon"):
        pm.optimizer.DistributedOptimizer(paddle.optimizer.SGD(1.0, [weight]), layout)
    with pytest.raises(ValueError, match="grad_dtype is 'int8'"):
        distributed([weight], layout, grad_dtype=mine(None, "int8"))
    with pytest.raises(ValueError, match="other dtypes, attributes or main_grad"):
        distributed([parameter(ONES, mine("float32", "float16"))], layout)


def test_the_optimizer_inside_is_not_to_be_stepped_until_the_wrapper_is_gone():
    model = nn.ParameterList([parameter(None, "bfloat16", weight=[0])])
    optimizer = distributed(model.parameters(), pm.Layout(), grad_dtype="float32")
    inner, twin = optimizer._inner_opt, copy.deepcopy(model)
    model[0].clone().backward()
    twin.clear_gradients()
    with pytest.raises(RuntimeError, match="inside a DistributedOptimizer"):
        inner.step()
    optimizer.set_lr(2.0)
    optimizer.step()
    del optimizer
    gc.collect()
    model[0].clone().backward()
    inner.step()
    assert values(model[0]) == -2 - 4 and not hasattr(model[0], "main_grad")


def test_odd_parameters_in_one_process():
    def run(wrap):
        model = nn.LayerList([nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2).to(dtype="float64")])
        randomise(model).scalar = paddle.create_parameter([], "float32", is_bias=True)
        optimizer = wrap(pm.optimizer.SGD(0.1, [*model.parameters(), model.scalar]))
        for _ in range(3):
            rows = model[0](paddle.to_tensor([0, 0, 2])) + model.scalar
            model[1](rows.astype("float64")).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return np.concatenate([values(each).ravel() for each in model.parameters()])

    wrapped = run(lambda inner: pm.optimizer.DistributedOptimizer(inner, pm.Layout()))
    np.testing.assert_allclose(wrapped, run(lambda inner: inner), atol=1e-6)


@two
@pytest.mark.parametrize("fault", ["seed", "order"])
def test_copies_that_start_apart_are_refused(fault):
    weights = [parameter([1], weight=[value]) for value in (1, 2)]
    given = mine(weights, weights[::-1] if fault == "order" else [parameter([1]), weights[1]])
    cause = "(different values.* one seed|list different parameters)"  # if Paddle's names show it
    with pytest.raises(ValueError, match=f"{cause}.* same order"):
        distributed(given, pm.Layout()).step()


@two
def test_an_earlier_optimizer_that_only_one_rank_has_collected(timing):
    def stepped_once():
        model = pm.shard_model(randomise(pm.MoELayer(4, 8, num_experts=2)), layout)
        optimizer = distributed(model.parameters(), layout)
        model(paddle.ones([3, 4])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return model, optimizer

    layout = pm.Layout(ep=2)
    kept = mine(None, stepped_once())
    gc.collect()
    assert pm.check_replicas(stepped_once()[0], layout) == []
    del kept

"""Set-ups in which gradients are reduced never, twice, or by something that does not know them."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_moe as pm
from support.models import one_process_norm, randomise, run_backward, tiny_gpt2
from support.ranks import mine
from support.tensors import backward, bits, pairs, parameter, set_gradient, tensor

Clip = pm.ClipGradByGlobalNorm
two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)
both_optimizers = pytest.mark.parametrize(
    "optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"]
)
NEVER_SYNCED = r"experts\.w1' has not been through sync_gradients"


def assert_refused_until_synced(model, optimizer, layout, message):
    before = list(map(bits, model.parameters()))
    run_backward(model, layout)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert list(map(bits, model.parameters())) == before
    pm.sync_gradients(model, layout)
    optimizer.step()
    assert pm.check_replicas(model, layout) == []


@two
@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("find_unused", [False, True])
def test_gpt2_trains_in_data_parallel(experts, find_unused):
    model, clip = tiny_gpt2(experts=experts), Clip(1, verify=True)
    run_backward(paddle.DataParallel(model, find_unused_parameters=find_unused), pm.Layout())
    pm.optimizer.AdamW(parameters=model.parameters(), grad_clip=clip).step()
    assert clip.last_norm == pytest.approx(one_process_norm(experts), rel=1e-6)


@two
@both_optimizers
@pytest.mark.parametrize("wrap", [paddle.DataParallel, copy.deepcopy], ids=["wrapped", "copied"])
@pytest.mark.parametrize("clip", [None, True], ids=["no clip", "our clip"])
def test_experts_that_were_never_reduced(optimizers, wrap, clip):
    layout = pm.Layout(ep=2)
    model = wrap(pm.shard_model(tiny_gpt2(experts=4), layout))
    optimizer = optimizers.SGD(0.1, model.parameters(), grad_clip=clip and Clip(1))
    assert_refused_until_synced(model, optimizer, layout, NEVER_SYNCED)


@two
def test_a_warm_up_and_a_load_are_not_taken_for_a_step():
    layout = pm.Layout(ep=2)
    model, saved = (pm.shard_model(tiny_gpt2(seed, experts=4), layout) for seed in (1, 0))
    clip = Clip(1, layout=layout)
    optimizer = paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip)
    run_backward(model, layout)
    optimizer.clear_grad()
    model.set_state_dict(saved.state_dict())
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    optimizer.step()
    assert clip.last_norm == pytest.approx(one_process_norm(4), rel=1e-6)


@two
def test_a_sharded_model_with_neither_a_reduction_nor_a_clip():
    model = pm.shard_model(tiny_gpt2(), layout := pm.Layout())
    optimizer = pm.optimizer.SGD(0.1, model.parameters())
    assert_refused_until_synced(model, optimizer, layout, "differs between ranks 0 and 1")


@two
def test_gradients_from_paddle_grad_that_were_never_reduced():
    layout = pm.Layout(ep=2)
    layer = pm.shard_model(pm.MoELayer(4, 8, 2), layout)
    weights = layer.experts.parameters()
    gradients = paddle.grad(layer(paddle.ones([3, 4])).sum(), weights)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    with pytest.raises(RuntimeError, match=NEVER_SYNCED):
        Clip(1, layout=layout)(pairs(weights))


@two
def test_gradients_from_paddle_grad_that_are_added_up_by_hand_between_syncs():
    layout = pm.Layout(ep=2)
    layer = pm.shard_model(pm.MoELayer(4, 8, 2), layout)
    weight = layer.experts.w1
    [gradient] = paddle.grad(layer(paddle.ones([3, 4])).sum(), [weight])
    weight.main_grad = gradient.clone()
    pm.sync_gradients(layer, layout)
    weight.main_grad = weight.main_grad + gradient
    with pytest.raises(RuntimeError, match="has been changed by hand"):
        pm.sync_gradients(layer, layout)


@two
def test_gradients_that_are_set_by_hand_on_every_step_are_fresh():
    layout, weight = pm.Layout(ep=2), parameter(weight=[0], is_expert=True)
    optimizer = paddle.optimizer.SGD(0.1, [weight])
    for gradient in (2, 1, 1):
        weight.grad = tensor([gradient])
        pm.sync_gradients([weight], layout)
        assert weight.grad.item() == gradient / 2
        optimizer.step()
        optimizer.clear_grad()


@two
@pytest.mark.parametrize("shards_the_wrapper", [False, True])
def test_data_parallel_before_sharding(shards_the_wrapper):
    layer = pm.MoELayer(4, 8, 4)
    wrapper = paddle.DataParallel(layer)
    with pytest.raises(ValueError, match="Shard first, and then wrap"):
        pm.shard_model(wrapper if shards_the_wrapper else layer, pm.Layout(ep=2))
    assert layer.experts.w1.shape == [4, 4, 8]


@two
@pytest.mark.parametrize(("degree", "mark"), [("ep", "is_expert"), ("tp", "is_distributed")])
def test_data_parallel_around_weights_that_are_marked_by_hand(degree, mark):
    layer = paddle.nn.Linear(1, 1)
    setattr(layer.weight, mark, True)
    wrapper = paddle.DataParallel(layer)
    wrapper(tensor([[mine(6, 8)]])).sum().backward()
    with pytest.raises(ValueError, match="but DataParallel overwrites it"):
        Clip(1, layout=pm.Layout(**{degree: 2}))(pairs(layer.parameters()))


@two
def test_an_expert_that_sync_gradients_takes_for_dense():
    layout = pm.Layout(ep=2)
    weights = [parameter([1], weight=[5]), parameter([mine(6, 8)], weight=[mine(1, 2)], name="w")]
    with pytest.raises(ValueError, match="'w' has different values .* set is_expert=True"):
        pm.sync_gradients(weights, layout)
    weights[1].set_value(tensor([1]))
    pm.sync_gradients(weights, layout)
    with pytest.raises(ValueError, match="sync_gradients has taken the two for replicas"):
        Clip(1, lambda each: each.name == "w", layout=layout)(pairs(weights))


@two
@pytest.mark.parametrize("degree", ["tp", "pp"])
def test_a_partial_gradient_that_something_else_has_summed(random, degree):
    marks = (
        {"sequence_parallel": True} if degree == "tp" else {"is_firstly_shared": mine(True, False)}
    )
    gradient = random.normal(size=16)
    pm.sync_gradients([parameter(gradient * mine(1, 2), **marks)], pm.Layout(**{degree: 2}))
    with pytest.raises(ValueError, match="have summed it already"):
        pm.sync_gradients([parameter(gradient, **marks)], pm.Layout(**{degree: 2}))


@two
def test_a_backward_after_the_last_sync():
    layout = pm.Layout(ep=2)
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    run_backward(paddle.DataParallel(model), layout)
    with pytest.raises(RuntimeError, match=NEVER_SYNCED):
        Clip(1, layout=layout)(pairs(model.parameters()))


@two
@pytest.mark.parametrize("degrees", [{"ep": 2}, {}], ids=["ep 2", "dp 2"])
@pytest.mark.parametrize("wrap", [paddle.DataParallel, MixPrecisionLayer, lambda model: model])
def test_a_sync_after_each_micro_batch_gives_the_one_process_norm(degrees, wrap):
    layout, expected = pm.Layout(**degrees), one_process_norm(4)
    model, clip = wrap(pm.shard_model(tiny_gpt2(experts=4), layout)), Clip(1, layout=layout)
    optimizer = pm.optimizer.SGD(0.0, model.parameters(), grad_clip=clip)
    for set_to_zero in (True, False, True):
        run_backward(model, layout, 2, lambda: pm.sync_gradients(model, layout))
        optimizer.step()
        assert clip.last_norm == pytest.approx(expected, rel=1e-6)
        for each in model.parameters():
            each.main_grad.zero_() if wrap is MixPrecisionLayer else each.clear_gradient(
                set_to_zero
            )


@four
@pytest.mark.parametrize(
    ("degrees", "marks", "expected"),
    [
        ({"ep": 4}, {"is_expert": True}, 0.25),
        ({"ep": 2}, {"is_expert": True}, 0.5),
        ({"tp": 2}, {"sequence_parallel": True}, 2),
        ({"tp": 2, "ep": 2}, {"is_expert": True, "sequence_parallel": True}, 1),
        ({"pp": 2}, {"is_firstly_shared": None}, 2),
        ({"tp": 2}, {}, 1),
    ],
)
def test_syncing_again_never_reduces_twice(degrees, marks, expected):
    layout = pm.Layout(**degrees)
    marks = {name: value or layout.pp_rank == 0 for name, value in marks.items()}
    weight = parameter(weight=[0], **marks)

    def synced():
        pm.sync_gradients([weight], layout)
        return weight.grad.item() / expected

    for set_to_zero in (True, False):
        backward(weight, [1])
        assert synced() == synced() == 1
        backward(weight, [1])
        assert synced() == 2
        weight.clear_gradient(set_to_zero)
    set_gradient(weight, [3])
    assert synced() == 3


@two
def test_a_micro_batch_that_reaches_an_expert_on_one_rank_only():
    layout, weight = pm.Layout(ep=2), parameter(weight=[0], is_expert=True)
    for takes_part in (True, mine(True, False)):
        if takes_part:
            backward(weight, [1])
        pm.sync_gradients([weight], layout)
    assert weight.grad.item() == mine(1, 0.5)


@two
@pytest.mark.parametrize("how", ["has been added to", "has been changed by hand"])
def test_what_cannot_be_put_right_is_refused(how):
    layout, holder = (
        pm.Layout(ep=2),
        paddle.nn.ParameterList([parameter(weight=[0], is_expert=True)]),
    )
    MixPrecisionLayer(holder)  # whose hook comes before ours
    backward(holder[0], [1])
    pm.sync_gradients(holder, layout)
    holder[0].main_grad.zero_()
    backward(holder[0], [1])
    pm.sync_gradients(holder, layout)
    holder[0].main_grad.scale_(3) if "hand" in how else backward(holder[0], [1])
    with pytest.raises(RuntimeError, match=f"{how} .*since it was reduced"):
        pm.sync_gradients(holder, layout)


@two
@pytest.mark.parametrize("halves", [([1, 2], [3, 4]), ([3, 4], [4, 3])])
@pytest.mark.parametrize("marks", [{"is_norm": True}, {"is_gate": True}, {}, {"is_expert": True}])
def test_an_unsplit_weight_that_is_applied_to_split_heads(halves, marks):
    layout, weight = pm.Layout(tp=2), parameter(mine(*halves), name="q_norm", **marks)
    with pytest.raises(ValueError, match="'q_norm' differs .* set sequence_parallel=True"):
        pm.sync_gradients([weight], layout)
    weight.sequence_parallel = True
    pm.sync_gradients([weight], layout)
    assert weight.grad.tolist() == np.sum(halves, 0).tolist()


@two
def test_a_layout_that_is_not_the_models():
    layout, other = pm.Layout(ep=2), pm.Layout()
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    message = r"experts\.w1' was sharded over Layout.*ep=2.* Give it the model's layout"
    with pytest.raises(ValueError, match=message):
        pm.sync_gradients(model, other)
    pm.sync_gradients(model, layout)
    with pytest.raises(ValueError, match=message):
        Clip(1, layout=other)(pairs(model.parameters()))


@four
def test_a_moe_group_that_is_not_the_models():
    layout = pm.Layout(ep=2)
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    clip = Clip(np.inf, moe_group=layout.ep_group)
    clip(pairs(model.parameters()))
    assert clip.last_norm == pytest.approx(one_process_norm(4), rel=1e-6)
    with pytest.raises(ValueError, match="moe_group that does not fit"):
        Clip(1, moe_group=layout.world)(pairs(model.parameters()))


@two
def test_data_parallel_around_tensor_parallel_shards():
    model = pm.shard_model(tiny_gpt2(), pm.Layout(tp=2))
    before = list(map(bits, model.parameters()))
    with pytest.raises(ValueError, match="is a shard, and DataParallel overwrites"):
        paddle.DataParallel(model)
    assert list(map(bits, model.parameters())) == before


@two
@pytest.mark.fake_gpu
@both_optimizers
@pytest.mark.parametrize("nonfinite", ["skip", "propagate"])
@pytest.mark.parametrize("overflows", ["a gradient", "a weight of another optimizer's"])
@pytest.mark.filterwarnings("ignore:.*step skipped")
def test_an_overflow_on_one_rank_lowers_every_ranks_scale(optimizers, nonfinite, overflows):
    weights = [parameter(weight=[0], is_expert=True) for _ in range(2)]
    clip = Clip(1, layout=pm.Layout(ep=2), nonfinite=nonfinite)
    groups = [{"params": [each]} for each in weights]
    optimizer = clip.attach(optimizers.SGD(1.0, groups, grad_clip=clip))
    scaler = paddle.amp.GradScaler(init_loss_scaling=8)
    for is_bad, after in [(mine(False, True), 0), (False, -0.5)]:
        for each in weights:
            set_gradient(each, [np.inf if is_bad and overflows == "a gradient" else 4])
        if overflows != "a gradient":
            scaler.unscale_(optimizer)
            scaler.unscale_(paddle.optimizer.SGD(1.0, [parameter([np.inf if is_bad else 1])]))
        scaler.step(optimizer)
        scaler.update()
        assert scaler.state_dict()["scale"] == 4
        assert [each.item() for each in weights] == [after] * 2


@two
def test_tensor_parallel_ranks_route_alike_when_their_scores_differ_by_a_bit():
    layout = pm.Layout(tp=2)
    layer = pm.shard_model(randomise(pm.MoELayer(2, 8, 2, 1)), layout)
    layer.router.weight.set_value(tensor([[1, 0], [0, 1]]))
    x = tensor([[1, 1 + mine(-1e-6, 1e-6)], [0, 1]])
    layer(x).sum().backward()
    assert layer.tokens_per_expert.tolist() == [1, 1]


@four
@pytest.mark.parametrize("degrees", [{"tp": 2}, {"tp": 4, "ep": 2, "expert_tp": 2}])
def test_copies_stay_equal_when_backward_rounds_differently(degrees):
    layout, noise = pm.Layout(**degrees), np.random.default_rng(dist.get_rank())
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    for each in model.parameters():  # as atomic adds would
        each.register_hook(lambda g: g * tensor(1 + 1e-6 * noise.normal(size=g.shape)))
    optimizer = pm.optimizer.SGD(1.0, model.parameters(), grad_clip=Clip(9, layout=layout))
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    optimizer.step()
    assert pm.check_replicas(model, layout) == []

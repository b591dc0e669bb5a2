"""Paddle's incubate MoELayer, whose LayerList has only this rank's experts."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.models.moe import utils as operators
from paddle.distributed.utils.moe_utils import global_gather, global_scatter
from paddle.incubate.distributed.models.moe import MoELayer

import paddle_moe as pm
from support.foreign_moe import EXPERTS, INNER, WIDTH, Job, Kind, Model, reference, small_buckets
from support.ranks import mine
from support.runs import fresh_amp_state
from support.tensors import values

__all__ = ["fresh_amp_state", "small_buckets"]
pytestmark = [pytest.mark.slow, pytest.mark.fake_gpu]
on_two, on_four = pytest.mark.ranks(2, "own-experts"), pytest.mark.ranks(4, "own-experts")
in_both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

KIND = Kind(
    gate="gate.gate.weight",
    gate_bias="gate.gate.bias",
    scores=lambda logits: logits,
    expert_shapes=(
        ("0.weight", (WIDTH, INNER)),
        ("0.bias", (INNER,)),
        ("2.weight", (INNER, WIDTH)),
        ("2.bias", (WIDTH,)),
    ),
    expert=lambda x, up, up_bias, down, down_bias: (x @ up + up_bias).tanh() @ down + down_bias,
    top_k=1,  # with more, the layer's own backward is wrong, as a test below shows
)


def model_on(layout, gate="naive", top_k=1, **options):
    def expert():
        return nn.Sequential(nn.Linear(WIDTH, INNER), nn.Tanh(), nn.Linear(INNER, WIDTH))

    def layer():
        experts = nn.LayerList([expert() for _ in range(EXPERTS // layout.ep)])
        return MoELayer(WIDTH, experts, {"type": gate, "top_k": top_k}, layout.ep_group, **options)

    return Model(layer)


def job(dtype="float32", wraps=False, **degrees):
    layout = pm.Layout(**degrees)
    return Job(KIND, model_on(layout), layout, dtype, wraps)


@on_two
def test_the_emulated_operators_give_paddles_documented_results():
    given = paddle.to_tensor
    choices = given([[0, 2], [0, 2]])
    assert operators._number_count(choices, 6).tolist() == [2, 0, 2, 0, 0, 0]
    assert operators._assign_pos(choices, given([2, 2, 4, 4])).tolist() == [2, 0, 3, 1]
    limited = operators._limit_by_capacity(given([1, 2, 2, 8, 3, 6]), given([5, 5, 5]), 2)
    assert limited.tolist() == [1, 2, 2, 4, 3, 3]
    pruned = operators._prune_gate_by_capacity(given([1, 3, 3, 3, 2]), given([0, 3, 1, 2]), 4, 1)
    assert pruned.tolist() == [1, 3, 3, -1, 2]
    kept = operators._random_routing(choices, given([[0.9, 0.1], [0.7, 0.3]]), given([0.5, 0.5]))
    assert kept.tolist() == [[0, -1], [0, 2]]

    rows, counts = paddle.arange(5.0).reshape([5, 1]), given(mine([2, 1, 1, 1], [1, 1, 2, 1]))
    arrived = global_scatter(rows, counts, counts)
    assert arrived.flatten().tolist() == mine([0, 1, 0, 2, 1], [3, 2, 3, 4, 4])
    assert global_gather(arrived, counts, counts).tolist() == rows.tolist()


@in_both_types
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"ep": 2}, marks=on_two, id="ep"),
        pytest.param({"ep": 2, "wraps": True}, marks=on_two, id="ep-DataParallel"),
        pytest.param({"ep": 2}, marks=on_four, id="replicas"),
        pytest.param({"ep": 2, "wraps": True}, marks=on_four, id="replicas-DataParallel"),
        pytest.param({"ep": 2, "sharding": 4}, marks=on_four, id="ZeRO"),
    ],
)
def test_training_follows_float64(options, dtype):
    job(dtype, **options).train().assert_follows_the_reference()


@on_four
@in_both_types
def test_a_checkpoint_resumes_at_another_ep(dtype, shared_path):
    job(dtype, ep=2, sharding=4).train(range(3)).save(shared_path / "saved")
    for options in ({"ep": 4}, {"ep": 1, "sharding": 2}, {"ep": 4, "wraps": True}):
        job(dtype, **options).finish_from(shared_path / "saved").assert_follows_the_reference()


@on_four
@pytest.mark.parametrize("ep", [2, 4])
def test_with_mp_group_each_rank_routes_a_part_of_the_tokens(ep):
    layout = pm.Layout(tp=2, ep=ep, expert_tp=1)
    model = model_on(layout, mp_group=layout.tp_group)
    for layer in model.layers:
        for each in layer.gate.parameters():
            each.sequence_parallel = True
    Job(KIND, model, layout).train().assert_follows_the_reference()


@on_four
def test_with_mp_group_a_gate_that_is_not_marked_is_refused():
    layout = pm.Layout(tp=2, ep=2, expert_tp=1)
    with pytest.raises(ValueError, match="sequence_parallel"):
        Job(KIND, model_on(layout, mp_group=layout.tp_group), layout).train()


@on_two
def test_with_two_experts_for_a_token_paddles_backward_keeps_only_one_for_the_input():
    layer = MoELayer(1, nn.LayerList([nn.Identity(), nn.Identity()]), {"type": "naive"})
    layer.set_state_dict({KIND.gate: paddle.zeros([1, 2]), KIND.gate_bias: paddle.ones([2])})
    x = paddle.to_tensor([[[3.0]]], stop_gradient=False)
    (doubled := layer(x.clone())).backward()
    assert (doubled.item(), x.grad.item()) == (6, 1)


@on_four
def test_with_two_experts_for_a_token_the_last_layers_norms_follow_float64():
    layout, kind = pm.Layout(ep=2), KIND._replace(top_k=2)
    run = Job(kind, model_on(layout, top_k=2), layout)
    run.backward(0)
    run.optimizer.step()
    found = pm.gradient_norms(run.model.named_parameters(), layout)
    wanted = {name: norm for name, norm in reference(kind)[1][0].items() if "layers.1" in name}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


@on_two
@pytest.mark.parametrize(("gate", "top_k"), [("gshard", 2), ("switch", 1)])
def test_the_norm_under_gates_that_drop_tokens(gate, top_k):
    """They route at random, so the norm is worked out from each rank's own gradients."""
    layout = pm.Layout(ep=2)
    model = model_on(layout, gate, top_k)
    for layer in model.layers:
        layer.gate.capacity = (0.3, 0.3)
    run = Job(KIND, model, layout)
    run.backward(0)
    own = {n: values(p.grad) / 2 for n, p in model.named_parameters() if p.grad is not None}
    dist.all_gather_object(both := [], own)
    squares = sum((each[n] ** 2).sum() for each in both for n in each if "experts" in n)
    squares += sum(((both[0][n] + both[1][n]) ** 2).sum() for n in own if "experts" not in n)
    run.optimizer.step()
    assert run.clip.last_norm == pytest.approx(np.sqrt(squares), rel=1e-5)

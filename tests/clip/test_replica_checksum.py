"""Copies that are not copies, and ranks that were not given the same clip."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe.comm import deferred_read
from support.ranks import counting_collectives, mine, on_every_rank
from support.tensors import bits, needs_paddle_3, pairs, parameter, set_gradient, tensor, values

Clip = pm.ClipGradByGlobalNorm
two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)
DIFFERS = "gradient of parameter 'w' differs between ranks"


def forgotten_shard():
    return pairs([parameter([12]), parameter([mine(3, 4)], name="w")])


@two
@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_a_forgotten_mark_is_refused_every_time(order):
    clip = Clip(100, layout=pm.Layout(tp=2), norm_type=order)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{DIFFERS} 0 and 1.* set is_distributed=True"):
            clip(forgotten_shard())


@two
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
@pytest.mark.parametrize(
    ("degrees", "verify"), [({"tp": 2}, None), ({}, None), ({}, True), (None, True)], ids=str
)
def test_every_rank_raises_before_any_change(optimizers, degrees, verify):
    weights = [each for each, _ in forgotten_shard()]
    clip = Clip(1, layout=None if degrees is None else pm.Layout(**degrees), verify=verify)
    optimizer = optimizers.SGD(1.0, weights, grad_clip=clip)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=DIFFERS):
            optimizer.step()
    assert [(each.item(), each.grad.item()) for each in weights] == [(0, 12), (0, mine(3, 4))]


@two
@pytest.mark.parametrize(("verify", "expected"), [(None, ["all_reduce"]), (False, [])])
def test_pure_data_parallelism_takes_one_collective_a_step(verify, expected):
    Clip(1, layout=pm.Layout(tp=2), verify=False)(forgotten_shard())
    clip = Clip(1, layout=pm.Layout(), verify=verify)
    clip(pairs([parameter([3])]))
    with counting_collectives() as calls:
        clip(pairs([parameter([3])]))
    assert calls == expected


@four
@pytest.mark.parametrize("odd_rank", range(4))
@pytest.mark.parametrize(
    "marks",
    [{}, {"is_distributed": True}, {"is_expert": True}, {"need_clip": False}],
    ids=["dense", "split", "expert", "unclipped"],
)
def test_one_small_tensor_on_one_rank_among_large_ones(random, marks, odd_rank):
    others = [parameter(random.normal(size=300) * 100, **marks) for _ in range(50)]
    small = parameter([0.1 * (1.001 if dist.get_rank() == odd_rank else 1)], name="w", **marks)
    with pytest.raises(RuntimeError, match=DIFFERS):
        Clip(1, layout=pm.Layout(tp=2), verify=True)(pairs([*others[:9], small, *others[9:]]))


@four
@pytest.mark.parametrize("gradients", [(3, 4, 4, 3), (2, 1, 4, 2), (1, None, 1, 1), (0, 0, 0, 1)])
def test_faults_that_could_cancel_or_hide(gradients):
    own = mine(*gradients)
    weight = parameter(None if own is None else [own], weight=[0], name="w", is_distributed=True)
    with pytest.raises(RuntimeError, match=DIFFERS):
        Clip(1, layout=pm.Layout(tp=2))(pairs([weight]))


@two
@pytest.mark.parametrize("strict", [None, True])
@pytest.mark.parametrize(
    ("dtype", "near", "far"), [("float32", 4e-5, 1e-4), ("float16", 4e-3, 1e-2)]
)
def test_rounding_is_no_fault_and_costs_a_steady_step_nothing(strict, dtype, near, far):
    def step(clip, gap):
        clip(pairs([parameter([1 + mine(0, gap)], dtype, name="w") for _ in range(20)]))

    clip = Clip(1, layout=pm.Layout(tp=2), verify=strict)
    step(clip, near)
    with counting_collectives() as calls:
        step(clip, near)
    assert calls == ["all_reduce"]
    with pytest.raises(RuntimeError, match=DIFFERS):
        step(Clip(1, layout=pm.Layout(tp=2), verify=True), far)


@two
def test_order_names_and_a_zero_for_a_missing_gradient_do_not_matter():
    weights = [parameter([size], name=f"{size} on {dist.get_rank()}") for size in (3, 4)]
    weights.append(parameter(mine([0], None), weight=[0]))
    clip = Clip(1, layout=pm.Layout(tp=2), verify=True)
    clip(pairs(weights[:: mine(1, -1)]))
    assert clip.last_norm == 5


@four
@pytest.mark.parametrize("degrees", [{}, {"ep": 4}, {"tp": 2, "ep": 2}])
def test_the_check_never_alters_a_bit(random, degrees):
    layout, own = pm.Layout(**degrees), np.random.default_rng(dist.get_rank() if degrees else 0)
    for _ in range(5):
        dense, expert, seen = random.normal(size=70_001), own.normal(size=999), set()
        for strict in (None, True, False):
            given = pairs(
                [parameter(dense), parameter(expert, is_expert=True, is_distributed=True)]
            )
            clip = Clip(1, layout=layout, verify=strict)
            clip(given)
            seen.add((clip.last_norm, *(bits(gradient) for _, gradient in given)))
        assert len(seen) == 1


@two
def test_with_true_pure_data_parallel_ranks_skip_and_refuse_together():
    weight, clip = parameter([mine(1, np.nan)]), Clip(1, layout=pm.Layout(), verify=True)
    with pytest.warns(RuntimeWarning, match="step skipped"):
        pm.optimizer.SGD(1.0, [weight], grad_clip=clip).step()
    assert (weight.item(), clip.skipped_steps) == (0, 1)
    with pytest.raises(mine(RuntimeError, TypeError), match=mine("Another rank raised", "int64")):
        clip([(weight, paddle.to_tensor([1], mine("float32", "int64")))])


@two
def test_dense_gradients_under_moe_group_are_checked():
    with pytest.raises(RuntimeError, match=DIFFERS):
        Clip(1, moe_group=dist.get_group(0))(forgotten_shard())


@two
@pytest.mark.parametrize("degrees", [{"tp": 2}, {}], ids=str)
@pytest.mark.parametrize(
    ("faulty", "raised_at"), [(0, 0), (2, 2), (5, 5 + deferred_read.GPU_DELAY)]
)
def test_on_a_gpu_only_the_first_steps_wait(monkeypatch, degrees, faulty, raised_at):
    monkeypatch.setattr(deferred_read, "delay_on", lambda device: deferred_read.GPU_DELAY)
    weight, clip = parameter([3], name="w"), Clip(1, layout=pm.Layout(**degrees))
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=clip)
    with pytest.raises(RuntimeError, match=DIFFERS):
        for step in range(20):
            set_gradient(weight, [mine(3, 4) if step == faulty else 3])
            optimizer.step()
            assert dist.get_rank() or clip.last_norm == 3  # a read on one rank changes nothing
    assert step == raised_at


@two
def test_gradients_that_look_whole_in_the_place_of_zero_slices():
    clip = Clip(1, layout=pm.Layout(sharding=2))
    clip(pairs([parameter([0, 0])]))
    with pytest.raises(RuntimeError, match="as whole gradients are. Use sharding=1"):
        clip(pairs([parameter([3, 4])]))


@four
def test_zero_slices_are_compared_as_wholes():
    layout = pm.Layout(sharding=2)
    clip = Clip(1, layout=layout, verify=True)
    clip(pairs([parameter(mine([3], [4, 12], [3, 4], [12]))]))
    assert clip.last_norm == 13
    with pytest.raises(RuntimeError, match=DIFFERS):
        clip(pairs([parameter([mine(3, 4, 3, 5)], name="w")]))


@two
def test_tied_gradients_that_were_not_summed():
    tied = parameter([mine(3, 4)], name="w", is_firstly_shared=mine(True, False))
    with pytest.raises(RuntimeError, match="tied parameter 'w' differs between pipeline stages"):
        Clip(1, layout=pm.Layout(pp=2))(pairs([tied]))


@needs_paddle_3
@pytest.mark.ranks(2, "mesh")
def test_a_replicated_dist_tensor_that_is_not():
    mesh = dist.ProcessMesh([0, 1])
    from_local = dist.auto_parallel.api.dtensor_from_local
    gradient = from_local(tensor([mine(3, 4)]), mesh, [dist.Replicate()])
    with pytest.raises(RuntimeError, match=DIFFERS):
        Clip(1)([(parameter(weight=[0], name="w"), gradient)])


@two
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("clip_norm", {"clip_norm": 2}),
        ("norm_type", {"norm_type": np.inf}),
        ("nonfinite", {"nonfinite": "propagate"}),
        ("verify", {"verify": False}),
        ("labels", {"label_func": lambda _: "a", "labels": ["a", "b"]}),
        ("layout", {"layout": {"ep": 2}}),
    ],
)
def test_ranks_with_different_options_all_raise(name, other):
    layouts = [pm.Layout(tp=2), pm.Layout(**other.get("layout", {"tp": 2}))]
    options = {"clip_norm": 1} | mine({}, other) | {"layout": mine(*layouts)}
    weight = parameter([3, 4])
    with pytest.raises(ValueError, match=f"{name}=.* on rank 0, but {name}=.* on rank 1") as caught:
        Clip(**options)(pairs([weight]))
    assert len(set(on_every_rank(str(caught.value)))) == 1
    assert values(weight.grad).tolist() == [3, 4]


@two
def test_a_limit_that_is_later_set_on_one_rank_only():
    clip = Clip(1, layout=pm.Layout(ep=2))
    clip([])
    clip.clip_norm = mine(0.5, 1)
    with pytest.raises(RuntimeError, match="clip_norm=0.5 on rank 0, but clip_norm=1.0 on rank 1"):
        clip([])

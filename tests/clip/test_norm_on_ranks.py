"""The norm on several ranks is that of the unsharded model."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.incubate.distributed.models import moe

import paddle_moe as pm
from support.ranks import counting_collectives, mine, on_every_rank
from support.tensors import norm_of, pairs, parameter, values

Clip = pm.ClipGradByGlobalNorm
two, four = pytest.mark.ranks(2), pytest.mark.ranks(4)


def norm(parameters, **options):
    clip = Clip(1, **options)
    clip(pairs(parameters))
    assert len(set(on_every_rank(clip.last_norm))) == 1
    return clip.last_norm


def is_expert(each):
    return each.name.startswith("expert")


def expert_options(kind):
    where = {"layout": pm.Layout(ep=2)} if kind == "layout" else {"moe_group": dist.get_group(0)}
    return {"is_expert_param_func": is_expert, **where}


@two
@pytest.mark.parametrize("kind", ["moe_group", "layout"])
def test_experts_are_summed(kind):
    assert (
        norm([parameter([12]), parameter([mine(3, 4)], name="expert")], **expert_options(kind))
        == 13
    )


@two
@pytest.mark.parametrize("kind", ["moe_group", "layout"])
def test_a_rank_without_expert_gradients(kind):
    expert = parameter(mine([4], None), weight=[0], name="expert")
    assert norm([parameter([3]), expert], **expert_options(kind)) == 5
    assert norm(mine([], [parameter([4], name="expert")]), **expert_options(kind)) == 4


@two
def test_it_agrees_with_paddles_moe_clip():
    def clipped(kind):
        given = pairs([parameter([12]), parameter([mine(3, 4)], name="expert")])
        return [g.item() for _, g in kind(1, is_expert, dist.get_group(0))(given)]

    assert clipped(Clip) == pytest.approx(clipped(moe.ClipGradByGlobalNorm), rel=1e-6)


@two
def test_moe_group_goes_by_marks_without_an_expert_function():
    parameters = [parameter([12]), parameter([mine(3, 4)], is_expert=True)]
    assert norm(parameters, moe_group=dist.get_group(0)) == 13


@two
def test_tensor_parallel():
    shards = [parameter([mine(3, 4)], is_distributed=True), parameter([12])]
    assert norm(shards, layout=pm.Layout(tp=2)) == 13


@two
@pytest.mark.parametrize("marked_as_split", [False, True])
def test_whole_experts_on_the_tensor_parallel_ranks(marked_as_split):
    expert = parameter([mine(3, 4)], is_expert=True, is_distributed=marked_as_split)
    assert norm([expert], layout=pm.Layout(tp=2, ep=2, expert_tp=1)) == 5


@four
def test_split_experts():
    parameters = [
        parameter([1]),
        parameter([mine(2, 4, 2, 4)], is_distributed=True),
        parameter([mine(1, 3, 5, 5)], is_distributed=True, is_expert=True),
    ]
    assert norm(parameters, layout=pm.Layout(tp=2, ep=2)) == 9


@two
def test_a_tied_weight_counts_once_and_is_scaled_on_both_stages():
    tied = parameter([3, 4], is_firstly_shared=mine(True, False))
    assert norm([tied], layout=pm.Layout(pp=2)) == 5
    assert values(tied.grad) == pytest.approx([0.6, 0.8])


@four
def test_zero_slices_with_replicas():
    assert norm([parameter([mine(3, 4, 3, 4)])], layout=pm.Layout(sharding=2)) == 5


@two
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("order", [2, np.inf])
@pytest.mark.parametrize("marks", [{"is_expert": True}, {}], ids=["owned", "a copy"])
def test_an_overflow_on_one_rank_skips_on_all(bad, order, marks):
    clip = Clip(1, layout=pm.Layout(ep=2), norm_type=order)
    clip([])
    given = pairs([parameter([1]), parameter([mine(1, bad)], name="w", **marks)])
    with (
        counting_collectives() as calls,
        pytest.warns(RuntimeWarning, match=mine("another", "'w'")),
    ):
        assert clip(given) == []
    assert (calls, clip.skipped_steps) == (["all_reduce"], 1)


@two
@pytest.mark.parametrize("nonfinite", ["skip", "propagate"])
def test_a_refusal_on_one_rank_raises_on_all(nonfinite):
    good, clip = parameter([3, 4]), Clip(1, layout=pm.Layout(ep=2), nonfinite=nonfinite)
    other = paddle.to_tensor([1], mine("float32", "int64"))
    with pytest.raises(mine(RuntimeError, TypeError), match=mine("Another rank raised", "int64")):
        clip([*pairs([good]), (parameter(weight=[0]), other)])
    assert values(good.grad).tolist() == [3, 4]


@two
def test_marks_without_a_layout_are_warned_of():
    with pytest.raises(ValueError, match="'w' is a shard or an expert"):
        Clip(1)(pairs([parameter([1], name="w", is_distributed=True)]))


@two
@pytest.mark.filterwarnings("ignore:The optimizer calls the clip once")
@pytest.mark.parametrize("how", ["attached", "not attached", "fused"])
def test_ranks_whose_groups_differ(how):
    dense, expert = parameter([3]), parameter([4], is_expert=True)
    groups = pm.split_params_into_different_groups_for_optimizer(mine([dense, expert], [dense]))
    clip = Clip(1, layout=pm.Layout(ep=2))
    optimizer = (pm.optimizer if how == "fused" else paddle.optimizer).SGD(
        1.0, groups, grad_clip=clip
    )
    clip([])
    with counting_collectives() as calls:
        (clip.attach(optimizer) if how == "attached" else optimizer).step()
    assert (calls, clip.last_norm, values(dense)[0]) == (["all_reduce"], 5, pytest.approx(-0.6))


def every_layout(world):
    for tp, pp, ep, expert_tp, sharding in itertools.product(range(1, world + 1), repeat=5):
        if world % (tp * pp * sharding) == 0 and world % (pp * ep * expert_tp) == 0:
            yield {"tp": tp, "pp": pp, "ep": ep, "expert_tp": expert_tp, "sharding": sharding}


def cut_random_model(random, tp, pp, ep, expert_tp, sharding):
    """A whole model's gradients by label, and this rank's parameters, from the rank order alone."""
    stage_size = dist.get_world_size() // pp
    stage, inside = divmod(dist.get_rank(), stage_size)
    zero_group = [
        r
        for r in range(inside % tp, stage_size, tp)
        if r // tp // sharding == inside // tp // sharding
    ]
    whole, own = {label: [] for label in ("dense", "expert", "gate", "norm")}, []
    for _ in range(12):
        label = random.choice(list(whole))
        split, tied, unclipped, absent = random.random(4) < (0.5, 0.3, 0.1, 0.1)
        home, dtype = random.integers(pp), random.choice(["float16", "float32", "float64"])
        gradient = random.normal(size=(ep, random.integers(1, 40))).astype(dtype).astype(float)
        whole[label] += [] if unclipped or absent else [gradient]
        if stage != home and not (tied and stage > home):
            continue
        marks = {"is_distributed": bool(split), "need_clip": not unclipped}
        marks |= {} if label == "dense" else {f"is_{label}": True}
        marks |= {"is_firstly_shared": stage == home} if tied else {}
        if label == "expert":
            piece = gradient[inside // expert_tp % ep]
            piece = np.array_split(piece, expert_tp)[inside % expert_tp] if split else piece
            sharers = [r for r in zero_group if (r - inside) % (ep * expert_tp) == 0]
        else:
            piece = np.array_split(gradient.ravel(), tp)[inside % tp] if split else gradient.ravel()
            sharers = zero_group
        piece = np.array_split(piece, len(sharers))[sharers.index(inside)]
        own.append(
            parameter(None if absent or not piece.size else piece, dtype, weight=[0], **marks)
        )
    return whole, own


def check_random_models(degrees):
    layout = pm.Layout(**degrees)
    for seed, order in enumerate([2, 2, 2, 1, np.inf]):
        whole, own = cut_random_model(np.random.default_rng([seed, *degrees.values()]), **degrees)
        clip = Clip(np.inf, layout=layout, norm_type=order)
        clip(pairs(own))  # the first step talks more
        clip.clip_norm = 0.5
        with counting_collectives() as calls:
            clip(pairs(own))
        assert calls == ["all_reduce"]
        assert clip.last_norm == pytest.approx(norm_of(sum(whole.values(), []), order), rel=1e-6)
        assert clip.norms == pytest.approx(
            {k: norm_of(v, order) for k, v in whole.items()}, rel=1e-6
        )
        assert len(set(on_every_rank((clip.last_norm, *clip.norms.values())))) == 1


@four
def test_random_models_on_every_layout_of_four_ranks():
    layouts = list(every_layout(4))
    assert len(layouts) == 46
    for degrees in layouts:
        check_random_models(degrees)


@pytest.mark.slow
@pytest.mark.ranks(6)
def test_random_models_on_layouts_of_six_ranks():
    for degrees in list(every_layout(6))[3::7]:
        check_random_models(degrees)

import paddle
import paddle.distributed as dist
import pytest

import paddle_moe as pm
from paddle_moe.comm import collectives, process_groups
from support.tensors import pairs, parameter

four = pytest.mark.ranks(4)
AXES = ("dp", "tp", "pp", "ep", "expert_tp", "expert_dp", "sharding")


def ranks_by_axis(layout):
    return {axis: getattr(layout, f"{axis}_group").ranks for axis in AXES}


@pytest.mark.parametrize("make", [pm.Layout, pm.Layout.from_groups, pm.Layout.from_fleet])
def test_one_process_needs_no_launcher(make):
    layout, weight = make(), parameter([3, 4], is_expert=True)
    assert {(getattr(layout, axis), getattr(layout, f"{axis}_rank")) for axis in AXES} == {(1, 0)}
    pm.sync_gradients([weight], layout)
    assert pm.check_replicas([weight], layout) == [] and weight.grad.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("degrees", "error", "message"),
    [
        ({"tp": 2}, ValueError, "tp=2 times pp=1 does not divide the world size of 1"),
        ({"ep": 0}, ValueError, "ep is 0"),
        ({"pp": 1.0}, TypeError, "pp must be an integer"),
    ],
)
def test_bad_degrees(degrees, error, message):
    with pytest.raises(error, match=message):
        pm.Layout(**degrees)


@four
def test_degrees_that_do_not_fit_raise_on_every_rank():
    with pytest.raises(ValueError, match="ep=4 times expert_tp=2 .* 4 rank.* pass expert_tp=1"):
        pm.Layout(tp=2, ep=4)
    with pytest.raises(ValueError, match="sharding=4 does not divide dp=2. Use 1 or 2."):
        pm.Layout(tp=2, sharding=4)
    with pytest.raises(ValueError, match="but rank 3 for"):
        pm.Layout(tp=2 if dist.get_rank() == 3 else 1)
    with pytest.raises(ValueError, match="tp=3 times"):
        pm.Layout(tp=3 if dist.get_rank() == 3 else 1)


@four
def test_rank_order_and_groups():
    rank = dist.get_rank()
    near, far, everyone = [rank & 2, rank | 1], [rank & 1, rank | 2], [0, 1, 2, 3]
    for degrees, expected in [
        ({"tp": 2, "pp": 2}, {"tp": near, "expert_tp": near, "pp": far}),
        ({"pp": 2, "ep": 2}, {"dp": near, "ep": near, "pp": far}),
        ({"tp": 2, "ep": 4, "expert_tp": 1}, {"tp": near, "dp": far, "ep": everyone}),
        (
            {"ep": 2, "sharding": 2},
            {"dp": everyone, "ep": near, "expert_dp": far, "sharding": near},
        ),
    ]:
        layout = pm.Layout(**degrees)
        assert ranks_by_axis(layout) == dict.fromkeys(AXES, [rank]) | expected
        for axis, ranks in expected.items():
            total = paddle.to_tensor([10.0**rank])
            dist.all_reduce(total, group=getattr(layout, f"{axis}_group"))
            assert total.item() == sum(10**each for each in ranks)
            assert (getattr(layout, axis), getattr(layout, f"{axis}_rank")) == (
                len(ranks),
                ranks.index(rank),
            )


@four
def test_from_groups_takes_any_order_of_ranks():
    rank, usual = dist.get_rank(), pm.Layout(tp=2)
    near, far = usual.tp_group, usual.dp_group
    layout = pm.Layout.from_groups(tp_group=far, ep_group=near)
    assert layout.tp_group is far and layout.expert_tp_group.ranks == far.ranks
    assert (layout.tp_rank, layout.dp_rank, layout.ep_rank) == (rank // 2, rank % 2, rank % 2)
    clip = pm.ClipGradByGlobalNorm(1, layout=layout)
    split = parameter([[2, 2, 4, 4][rank]], is_distributed=True)
    expert = parameter([[1, 3, 5, 5][rank]], is_distributed=True, is_expert=True)
    clip(pairs([parameter([1]), split, expert]))
    assert clip.last_norm == 9
    with pytest.raises(ValueError, match="do not form a grid"):
        pm.Layout.from_groups(tp_group=near, dp_group=near)


@four
def test_groups_are_made_after_ranks_have_gone_different_ways():
    """As stages do that have different layers, each of which asks for a group of its own."""
    for _ in range(rank := dist.get_rank()):
        process_groups.alone()
    for parts in ([(0, 1, 3), (2,)], [(0,), (1, 2, 3)]):
        own = next(each for each in parts if rank in each)
        assert collectives.all_gather_json(rank, process_groups.split(parts)) == list(own)


@four
def test_describe(capsys):
    named = {
        "bias": parameter([1]),
        "columns": parameter([1], is_distributed=True),
        "expert": parameter([1], is_distributed=True, is_expert=True),
    }
    text = pm.describe(named.items(), pm.Layout(tp=2, ep=2))
    assert capsys.readouterr().out.endswith(text + "\n")
    rank = dist.get_rank()
    assert "keeps 12 bytes of weights, 12 of gradients and 24 of Adam's state" in text
    half = parameter(None, "bfloat16", weight=[0] * 100, main_grad=None)
    assert "200 bytes of weights, 400 of gradients and 300 of" in pm.describe(
        [half], pm.Layout(sharding=4)
    )
    assert [line.split() for line in text.splitlines()[2:]] == [
        ["bias", "[1]", "dense", "0,1,2,3", "0", "AdamW"],
        f"columns [1] dense, split over tp {rank & 1},{rank | 2} {rank & 1} AdamW".split(),
        f"expert [1] expert, split over expert_tp {rank} {rank} AdamW".split(),
    ]


@four
def test_check_replicas_names_what_has_drifted():
    rank = dist.get_rank()
    named = {
        "same": parameter(weight=[1]),
        "shard": parameter(weight=[rank % 2], is_distributed=True),
        "expert": parameter(weight=[rank], is_distributed=True, is_expert=True),
        "one bit off": parameter(weight=[1 + 2**-23 * (rank == 3)]),
        "unmarked shard": parameter(weight=[rank % 2]),
    }
    assert pm.check_replicas(named.items(), pm.Layout(tp=2, ep=2)) == [
        "one bit off",
        "unmarked shard",
    ]
    tied = {"tied": parameter(weight=[rank // 2], is_firstly_shared=rank < 2)}
    assert pm.check_replicas(tied.items(), pm.Layout(pp=2)) == ["tied"]


@four
def test_placement():
    rank, layout = dist.get_rank(), pm.Layout(tp=2, sharding=2)
    assert layout.world.ranks == [0, 1, 2, 3]
    assert layout.placement(parameter([1])) == ((0, 1, 2, 3), ((0, 2), (1, 3)), rank in (0, 2))
    far = (rank & 1, rank | 2)
    assert layout.placement(parameter([1], is_distributed=True)) == (far, (far,), True)
    for marks in ({"need_clip": False}, {"is_firstly_shared": False}):
        assert not layout.placement(parameter([1], **marks)).counts

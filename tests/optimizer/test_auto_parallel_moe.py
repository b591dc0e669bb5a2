"""Experts that are DistTensors, against NumPy and against stock Paddle in one process."""

import math

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import Replicate, Shard

import auto_parallel as example
import paddle_moe as pm
from paddle_moe.adaptive import AdaGC
from support.tensors import needs_paddle_3, norm_of, parameter, tensor, values

pytestmark = needs_paddle_3
on_ranks = pytest.mark.ranks(4, "mesh")
MESHES = {"ep": ([0, 1, 2, 3], ["ep"]), "dp x ep": ([[0, 1], [2, 3]], ["dp", "ep"])}
LIMIT = 0.25


def mesh_of(name):
    return dist.ProcessMesh(*MESHES[name])


def whole(each):
    return values(dist.unshard_dtensor(each.detach()) if each.is_dist() else each)


def label_of(name):
    labels = {"0.weight": "norm", "0.bias": "norm", "1.router.weight": "gate"}
    return (labels | {"1.up": "expert", "1.down": "expert"}).get(name, "dense")


def is_decayed(name):
    return label_of(name) != "norm" and not name.endswith("bias")


def stock_run(steps):
    """The example's weights and norms by Paddle's own clip and AdamW, in one process."""
    model, history = example.network(None), []
    names = {each.name: name for name, each in model.named_parameters()}
    optimizer = paddle.optimizer.AdamW(
        0.01,
        parameters=model.parameters(),
        weight_decay=0.1,
        apply_decay_param_fun=lambda name: is_decayed(names[name]),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(LIMIT),
    )
    for step in range(steps):
        example.loss_at(step, model, None).backward()
        found = [(label_of(name), values(each.grad)) for name, each in model.named_parameters()]
        history.append({own: norm_of(g for other, g in found if other == own) for own, _ in found})
        optimizer.step()
        optimizer.clear_grad()
    assert norm_of(history[0].values()) > LIMIT
    return model, history


def assert_follows_stock(model, history):
    expected, norms = stock_run(len(history))
    assert history == [pytest.approx(each, rel=1e-4) for each in norms]
    for got, want in zip(model.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(whole(got), values(want), atol=1e-5)


def test_the_example_runs_in_one_process():
    model = example.network(None)
    assert_follows_stock(model, example.train(model, None, steps=8))


def sharded(optimizer, model, mesh, stage):
    """The optimizer under `dist.shard_optimizer`, with that sharding stage unless it is 0."""
    if not stage:
        return dist.shard_optimizer(optimizer)
    for each in model.parameters():  # gloo cannot reduce-scatter
        each.register_hook(pm.layout.meshes.reduced)
    return dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("dp", mesh))


@on_ranks
@pytest.mark.parametrize("name", MESHES)
def test_the_example_follows_stock_paddle_in_one_process(name):
    model = example.network(mesh := mesh_of(name))
    assert_follows_stock(model, example.train(model, mesh, steps=8))
    assert model[1].up._local_shape[0] == example.EXPERTS // mesh.get_dim_size("ep")


@on_ranks
@pytest.mark.parametrize(
    ("optimizers", "stage", "has_groups"),
    [
        *((pm.optimizer, stage, False) for stage in (1, 2, 3)),
        (pm.optimizer, None, True),
        (paddle.optimizer, 0, True),
        (paddle.optimizer, 1, False),
    ],
)
def test_the_moe_under_each_wrapper(optimizers, stage, has_groups):
    mesh, clip, history = mesh_of("dp x ep"), pm.ClipGradByGlobalNorm(LIMIT), []
    model = dist.shard_layer(example.network(mesh), mesh)
    groups = pm.create_param_groups(model, 0.1, exempt_norms_and_biases=True)
    decayed = {each.name for name, each in model.named_parameters() if is_decayed(name)}
    optimizer = optimizers.AdamW(
        0.01,
        parameters=list(groups) if has_groups else model.parameters(),
        weight_decay=0.1,
        apply_decay_param_fun=None if has_groups else decayed.__contains__,
        grad_clip=clip,
    )
    clip.attach(optimizer)
    if stage is not None:
        optimizer = sharded(optimizer, model, mesh, stage)
    for step in range(3):
        example.loss_at(step, model, mesh).backward()
        optimizer.step()
        optimizer.clear_grad()
        history.append(clip.norms)
    assert_follows_stock(model, history)


def on_mesh(gradient, placements=None, **marks):
    mesh, placements = mesh_of("dp x ep"), placements or [Replicate(), Shard(0)]
    made = dist.shard_tensor(parameter(weight=np.zeros(np.shape(gradient))), mesh, placements)
    made.main_grad = dist.shard_tensor(tensor(gradient), mesh, placements)
    vars(made).update(marks)
    return made


def step(parameters, clip):
    pm.optimizer.SGD(1.0, parameters, grad_clip=clip).step()


MARKS = {
    "is_expert": ({"is_expert": True}, 5),
    "no_sync": ({"no_sync": True}, 5),
    "expert": ({"expert": True}, 5),
    "is_moe_param": ({"is_moe_param": True}, 5),
    "color": ({"color": {"color": "moe_expert"}}, 5),
    "mp_moe": ({"mp_moe": True}, 5),
    "is_distributed": ({"is_distributed": True}, 0),
    "both": ({"is_distributed": True, "is_expert": True}, 5),
    "function": ({"is_ours": True}, 5),
}


def clip_for(kind, **options):
    is_expert = (lambda each: hasattr(each, "is_ours")) if kind == "function" else None
    return pm.ClipGradByGlobalNorm(6.5, is_expert, **options)


@on_ranks
@pytest.mark.parametrize("verify", [None, True, False])
@pytest.mark.parametrize("kind", MARKS)
def test_a_marked_dist_tensor_gets_its_norm_and_label(kind, verify):
    (marks, norm), clip = MARKS[kind], clip_for(kind, verify=verify)
    parameters = [parameter([12]), on_mesh([3, 4], **marks)]
    step(parameters, clip)
    assert (clip.last_norm, clip.norms["expert"]) == (13, norm)
    assert [whole(each).tolist() for each in parameters] == [[-6], [-1.5, -2]]


@on_ranks
@pytest.mark.parametrize("kind", ["is_expert", "is_distributed", "function"])
@pytest.mark.parametrize("given", ["layout", "moe_group"])
def test_a_clip_that_is_given_ranks_asks_only_to_leave_them_out(kind, given):
    options = {given: pm.Layout(ep=2) if given == "layout" else dist.get_group(0)}
    with pytest.raises(ValueError, match="Make the clip without layout and moe_group"):
        step([on_mesh([3, 4], **MARKS[kind][0])], clip_for(kind, **options))


@on_ranks
def test_a_clip_that_has_seen_plain_tensors_takes_expert_dist_tensors():
    clip = pm.ClipGradByGlobalNorm(1)
    step([parameter([1])], clip)
    step([on_mesh([3, 4], is_expert=True)], clip)
    assert clip.norms["expert"] == 5


@on_ranks
def test_experts_without_a_gradient_need_no_layout():
    idle, clip = on_mesh([3, 4], is_expert=True), pm.ClipGradByGlobalNorm(1)
    idle.main_grad = None
    step([idle], clip)
    step([idle, parameter(weight=[0], is_expert=True), on_mesh([3, 4])], clip)
    assert (clip.last_norm, clip.norms["expert"]) == (5, 0)


@on_ranks
@pytest.mark.parametrize("verify", [None, False])
@pytest.mark.parametrize("kind", ["is_expert", "is_distributed", "function"])
def test_a_plain_expert_beside_dist_tensors_is_refused(kind, verify):
    parameters = [parameter([dist.get_rank()], **MARKS[kind][0]), on_mesh([3, 4])]
    with pytest.raises(ValueError, match="Give it placements with dist.shard_tensor"):
        step(parameters, clip_for(kind, verify=verify))
    assert not any(whole(each).any() for each in parameters)


@on_ranks
@pytest.mark.parametrize("way", ["shard_tensor", "shard_layer"])
def test_attributes_outlast_sharding_once_there_is_a_clip(way):
    mesh, clip = mesh_of("dp x ep"), pm.ClipGradByGlobalNorm(LIMIT)
    model = example.network(None)
    if way == "shard_layer":
        dist.shard_layer(model, mesh)
    else:
        for name in ("up", "down"):
            placed = dist.shard_tensor(getattr(model[1], name), mesh, example.over(mesh, "ep"))
            setattr(model[1], name, placed)
    groups = {each["name"]: each for each in pm.create_param_groups(model, 0.1)}
    assert [each.is_dist() and each.is_stacked for each in groups["expert"]["params"]] == [True] * 2
    example.loss_at(0, model, mesh).backward()
    step(model.parameters(), clip)
    assert clip.norms == pytest.approx(stock_run(1)[1][0], rel=1e-5)


@on_ranks
@pytest.mark.parametrize("experts", [4, 7])
@pytest.mark.parametrize(
    "placements",
    [
        lambda: [Replicate(), Shard(0)],
        lambda: [Shard(0), Shard(2)],
        lambda: [Shard(1), Replicate()],
        lambda: [Shard(0, shard_order=0), Shard(0, shard_order=1)],
        lambda: [Shard(0, shard_order=1), Shard(0, shard_order=0)],
    ],
)
def test_adagc_clips_each_expert_of_a_sharded_stack(random, placements, experts):
    first, second = random.normal(size=(2, experts, 3, 2)) * random.uniform(1, 9, (experts, 1, 1))
    second[::2] *= 10
    weight = on_mesh(first, placements(), is_expert=True, is_stacked=True)
    clip = pm.ClipGradByGlobalNorm(math.inf, adaptive=AdaGC(ratio=1.5, warmup_steps=1))
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=clip)
    optimizer.step()
    weight.main_grad = on_mesh(second, placements()).main_grad
    optimizer.step()
    before, now = (np.linalg.norm(each, axis=(1, 2), keepdims=True) for each in (first, second))
    factors = np.minimum(1, 1.5 * before / now)
    assert factors.min() < 1 == factors.max()
    expected = on_mesh(-first - factors * second, placements()).main_grad
    got, want = (values(each._local_value()) for each in (weight, expected))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@on_ranks
@pytest.mark.parametrize("stage", [0, 1])
def test_muon_is_refused_under_shard_optimizer(stage):
    mesh = mesh_of("dp x ep")
    optimizer = pm.optimizer.Muon(0.1, example.network(mesh))
    with pytest.raises(NotImplementedError, match="Muon needs whole matrices"):
        dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh) if stage else None)


@on_ranks
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_sharding_stages_refuse_parameter_groups(stage):
    mesh = mesh_of("dp x ep")
    groups = pm.create_param_groups(example.network(mesh), 0.1)
    optimizer = pm.optimizer.AdamW(parameters=groups)
    with pytest.raises(NotImplementedError, match="take no parameter groups"):
        dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("dp", mesh))


@on_ranks
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_adagc_follows_the_whole_moe_under_shard_optimizer(stage):
    def run(mesh):
        model, rule = example.network(mesh), AdaGC(warmup_steps=1)
        model = model if mesh is None else dist.shard_layer(model, mesh)
        # Without a mesh each rank runs alone, which only verify=False allows with experts.
        clip = pm.ClipGradByGlobalNorm(LIMIT, adaptive=rule, verify=mesh is not None)
        optimizer = pm.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
        if mesh is not None:
            optimizer = sharded(optimizer, model, mesh, stage)
        for at in range(3):
            example.loss_at(at, model, mesh).backward()
            optimizer.step()
            optimizer.clear_grad()
        return list(map(whole, model.parameters()))

    for got, want in zip(run(mesh_of("dp x ep")), run(None), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)

"""DistTensors and static programs, against stock Paddle in one eager process."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import Replicate, Shard

import auto_parallel as example
import paddle_moe as pm
from paddle_moe import ops
from support.programs import static_program
from support.ranks import counting_collectives
from support.tensors import needs_paddle_3, parameter, tensor, values

pytestmark = needs_paddle_3
on_square, on_line = pytest.mark.ranks(4, "mesh"), pytest.mark.ranks(2, "mesh")
each_kind = pytest.mark.parametrize("kind", ["SGD", "AdamW"])
STEPS, LIMIT = 4, 0.3


def square():
    return dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])


def line():
    return dist.ProcessMesh([0, 1], dim_names=["dp"])


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        random = np.random.default_rng(0)
        for name, shape in {"up": (4, 6), "down": (6, 4), "bias": (4,)}.items():
            start = paddle.nn.initializer.Assign(random.normal(size=shape).astype("float32"))
            setattr(self, name, self.create_parameter(shape, default_initializer=start))

    def forward(self, x):
        return paddle.matmul(paddle.tanh(paddle.matmul(x, self.up)), self.down) + self.bias

    def shard(self, mesh, **placements):
        for name, each in list(self.named_parameters()):
            setattr(
                self,
                name,
                dist.shard_tensor(each, mesh, placements.get(name, [Replicate()] * mesh.ndim)),
            )
        return self


def batch(step):
    return np.random.default_rng(step).normal(size=(8, 4)).astype("float32")


def loss_of(output, target):
    return paddle.mean(paddle.square(output - target))


def make(optimizers, kind, parameters, clip):
    options = {} if kind in ("SGD", "Momentum") else {"epsilon": 0.1}  # or Adam hides the factor
    return getattr(optimizers, kind)(
        0.1, parameters=parameters, grad_clip=clip, weight_decay=0.1, **options
    )


def train(model, optimizer, place=lambda x: x):
    for step in range(STEPS):
        x = place(tensor(batch(step)))
        loss_of(model(x), x).backward()
        optimizer.step()
        optimizer.clear_grad()


def alone(kind):
    model = Model()
    train(
        model,
        make(paddle.optimizer, kind, model.parameters(), paddle.nn.ClipGradByGlobalNorm(LIMIT)),
    )
    return [values(each) for each in model.parameters()]


def whole(each):
    return values(dist.unshard_dtensor(each.detach()) if each.is_dist() else each)


def assert_close(got, expected):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


@on_square
@each_kind
@pytest.mark.parametrize("stage", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("optimizers", [pm.optimizer, paddle.optimizer], ids=["fused", "stock"])
def test_training_on_a_2d_mesh(optimizers, kind, stage):
    mesh = square()
    model = Model().shard(mesh, up=[Replicate(), Shard(1)], down=[Replicate(), Shard(0)])
    optimizer = make(optimizers, kind, model.parameters(), pm.ClipGradByGlobalNorm(LIMIT))
    if stage:
        for each in model.parameters():  # gloo cannot reduce-scatter
            each.register_hook(pm.layout.meshes.reduced)
    if stage is not None:
        sharder = getattr(dist, f"ShardingStage{stage}")("dp", mesh) if stage else None
        optimizer = dist.shard_optimizer(optimizer, sharder)
    train(model, optimizer, lambda x: dist.shard_tensor(x, mesh, [Shard(0), Replicate()]))
    assert_close(map(whole, model.parameters()), alone(kind))


PLACEMENTS = [
    [Shard(0), Replicate()],
    [Replicate(), Shard(0)],
    [Shard(0), Shard(1)],
    [Replicate()] * 2,
]


@on_square
@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_uneven_and_expert_shards_take_one_all_reduce(random, kind):
    arrays = [random.normal(size=(2, 5, 3, 2)) for _ in range(5)]
    expected = [parameter(gradient, weight=weight) for weight, gradient in arrays]
    make(paddle.optimizer, kind, expected, paddle.nn.ClipGradByGlobalNorm(LIMIT)).step()
    parameters = [parameter(arrays[4][1], weight=arrays[4][0])]
    for (weight, gradient), placements in zip(arrays, PLACEMENTS, strict=False):
        parameters.insert(-1, dist.shard_tensor(parameter(weight=weight), square(), placements))
        parameters[-2].main_grad = dist.shard_tensor(tensor(gradient), square(), placements)
    clip = pm.ClipGradByGlobalNorm(LIMIT)
    clip([(parameters[0], parameters[0].main_grad * 0)])  # the first step talks more
    with counting_collectives() as calls:
        make(pm.optimizer, kind, parameters, clip).step()
    assert calls == ["all_reduce"]
    assert clip.last_norm == pytest.approx(np.linalg.norm([each[1] for each in arrays]), rel=1e-6)
    assert_close(map(whole, parameters), map(values, expected))


@on_square
def test_a_non_finite_shard_skips_on_every_rank():
    weight = dist.shard_tensor(parameter(weight=np.ones((2, 2))), square(), PLACEMENTS[2])
    weight.main_grad = dist.shard_tensor(tensor([[1, 1], [1, np.nan]]), square(), PLACEMENTS[2])
    with pytest.warns(RuntimeWarning, match="skipped"):
        make(pm.optimizer, "AdamW", [weight], pm.ClipGradByGlobalNorm(1)).step()
    assert whole(weight).tolist() == [[1, 1], [1, 1]]


@on_square
def test_the_operators_on_a_mixed_list(random):
    arrays = [random.normal(size=(4, 6)).astype("float32") for _ in range(5)]
    tensors = [
        dist.shard_tensor(tensor(a), square(), p) for a, p in zip(arrays, PLACEMENTS, strict=False)
    ]
    tensors.append(tensor(arrays[4]))
    squares = [np.sum(each.astype(float) ** 2) for each in arrays]
    assert whole(ops.squared_l2_norm(tensors, per_tensor=True)) == pytest.approx(squares, rel=1e-6)
    norm = np.sqrt(sum(squares))
    assert ops.clip_by_global_norm_(tensors + tensors[:1], norm / 2).item() == pytest.approx(
        norm, rel=1e-6
    )
    assert_close(map(whole, tensors), [each / 2 for each in arrays])
    assert not tensors[4].is_dist()


@on_line
def test_a_partial_tensor_is_reduced_before_it_is_squared():
    partial = dist.auto_parallel.api.dtensor_from_local(
        tensor([dist.get_rank() + 1]), line(), [dist.Partial()]
    )
    sharded = dist.shard_tensor(tensor([0, 4]), line(), [Shard(0)])
    assert whole(ops.squared_l2_norm([partial, sharded])) == 25
    with pytest.raises(ValueError, match="without layout and moe_group"):
        pm.ClipGradByGlobalNorm(1, layout=pm.Layout())([(parameter(weight=[0]), sharded)])


@on_line
def test_slices_of_fused_sharding_buffers():
    clip = pm.ClipGradByGlobalNorm(1)
    clip.should_comm_on_shard_dim, clip.sharding_group = True, dist.get_group(0)
    own = dist.auto_parallel.api.dtensor_from_local(
        tensor([3 + dist.get_rank()]), line(), [Replicate()]
    )
    clip([(parameter(weight=[0]), own)])
    assert clip.last_norm == 5


@on_line
@pytest.mark.parametrize("name", ["paddle_moe_sgd", "paddle_moe_adam", "paddle_moe_adamw"])
def test_the_registered_updates_follow_their_rule(name):
    def on_mesh(data, placement):
        return dist.shard_tensor(tensor(data), line(), [placement])

    weight, first, second = (on_mesh([each] * 2, Shard(0)) for each in (1, 0, 0))
    state = [None, first, second, None, tensor([0.5]), tensor([0.5])]
    flag = paddle.to_tensor([False])
    ops.update_in_program(
        name, weight, on_mesh([1, 3], Replicate()), tensor(0.5), state, flag, (0.5, 0.5, 1, 1)
    )
    expected = {"sgd": [0.5, -0.5], "adam": [0.75, 0.625], "adamw": [0.25, 0.125]}
    assert whole(weight) == pytest.approx(expected[name.removeprefix("paddle_moe_")])


def train_in_program(optimizers, kind, clip, batches):
    with static_program() as (main, startup):
        model, x = Model(), paddle.static.data("x", [8, 4])
        loss = loss_of(model(x), x)
        make(optimizers, kind, model.parameters(), clip).minimize(loss)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        for each in batches:
            executor.run(main, {"x": each}, [loss])
        scope = paddle.static.global_scope()
        weights = [np.array(scope.find_var(each.name).get_tensor()) for each in model.parameters()]
        return weights, clip.last_norm, clip.skipped_steps


@pytest.mark.parametrize(
    ("optimizers", "kind"),
    [(paddle.optimizer, "AdamW"), *((pm.optimizer, kind) for kind in ("SGD", "Adam", "AdamW"))],
)
def test_a_static_program_clips_and_skips(optimizers, kind):
    batches = [batch(step) for step in range(STEPS)]
    batches.insert(2, batches[0] * np.nan)
    weights, norm, skipped = train_in_program(
        optimizers, kind, pm.ClipGradByGlobalNorm(LIMIT), batches
    )
    assert_close(weights, alone(kind))
    assert norm > LIMIT and skipped == 1


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_a_static_program_measures_what_eager_mode_does(order):
    model, eager, static = (
        Model(),
        *(pm.ClipGradByGlobalNorm(LIMIT, norm_type=order) for _ in range(2)),
    )
    loss_of(model(tensor(batch(0))), tensor(batch(0))).backward()
    eager([(each, each.grad) for each in model.parameters()])
    assert train_in_program(pm.optimizer, "SGD", static, [batch(0)])[1] == pytest.approx(
        eager.last_norm
    )


def test_a_static_optimizer_that_cannot_skip_stops_at_a_step_that_is_not_finite():
    def train(kind, scale):
        clip = pm.ClipGradByGlobalNorm(1)
        return train_in_program(paddle.optimizer, kind, clip, [batch(0) * scale])[0]

    assert all(np.isfinite(each).all() for each in train("Momentum", 1))
    with pytest.raises(ValueError, match="AssertOp"):
        train("Momentum", np.nan)


@on_line
def test_a_static_program_cannot_verify():
    with pytest.raises(NotImplementedError, match="verify=True"):
        train_in_program(pm.optimizer, "SGD", pm.ClipGradByGlobalNorm(1, verify=True), [])


def test_a_static_program_can_raise():
    clip = pm.ClipGradByGlobalNorm(1, nonfinite="raise")
    with pytest.raises(ValueError, match="Assert"):
        train_in_program(pm.optimizer, "SGD", clip, [batch(0) * np.nan])


def test_the_operators_in_a_static_program():
    with static_program() as (main, _):
        x, y = (paddle.static.data(name, [1]) * 1 for name in "xy")
        squares = ops.squared_l2_norm([x, y], per_tensor=True)
        norm = ops.clip_by_global_norm_([x, y], 2.5)
        ops.scale_([y], 3)
        feed = {"x": np.float32([3]), "y": np.float32([4])}
        results = paddle.static.Executor(paddle.CPUPlace()).run(main, feed, [squares, norm, x + y])
    assert [each.tolist() for each in results] == [[9, 16], 5, [7.5]]


@pytest.fixture
def static_gloo(monkeypatch):
    """`dist.to_static` sets up its groups and its first barrier for NCCL only. These are gloo's."""
    from paddle.distributed.auto_parallel.static.process_group import ProcessGroup

    def instantiate(group):
        if not group._is_instantiate and group.id != 0:
            store = paddle.base.core.create_or_get_global_tcp_store()
            create = paddle.base.core.CommContextManager.create_gloo_comm_context
            create(store, str(group.id), group.local_rank(dist.get_rank()), group.nranks)
        group._is_instantiate = True

    monkeypatch.setattr(ProcessGroup, "instantiate", instantiate)
    monkeypatch.setattr(paddle._legacy_C_ops, "barrier", lambda *_: dist.barrier())
    yield
    paddle.disable_static()


@on_line
@each_kind
@pytest.mark.parametrize("parallel", ["data", "tensor"])
@pytest.mark.parametrize("optimizers", [pm.optimizer, paddle.optimizer], ids=["fused", "stock"])
def test_to_static_on_a_1d_mesh(optimizers, kind, parallel, static_gloo):
    expected, mesh = alone(kind), line()
    model = Model().shard(
        mesh, **({"up": [Shard(1)], "down": [Shard(0)]} if parallel == "tensor" else {})
    )
    model.up.is_expert = model.down.is_distributed = parallel == "tensor"  # placements overrule
    clip = pm.ClipGradByGlobalNorm(LIMIT)
    optimizer = make(optimizers, kind, model.parameters(), clip)
    placement = Shard(0) if parallel == "data" else Replicate()
    batches = [dist.shard_tensor(tensor(batch(step)), mesh, [placement]) for step in range(STEPS)]
    spec = dist.auto_parallel.static.dist_input_spec.DistributedInputSpec.from_dtensor
    compiled = dist.to_static(
        model,
        None,
        loss_of,
        optimizer,
        input_spec=[[spec(batches[0], "x")], [spec(batches[0], "y")]],
    )
    compiled.train()
    for x in batches:
        compiled(x, x)
    state = compiled.state_dict("param")
    assert_close([whole(state[name]) for name in ("up", "down", "bias")], expected)
    assert clip.last_norm > LIMIT


@on_line
def test_to_static_of_a_routed_moe(static_gloo):
    def adamw(optimizers, model, clip):
        return make(optimizers, "AdamW", model.parameters(), clip)

    mesh, clip = dist.ProcessMesh([0, 1], dim_names=["ep"]), pm.ClipGradByGlobalNorm(0.1)
    data = np.random.default_rng(0).normal(size=(4, 10, example.WIDTH))
    expected, model = example.network(None), dist.shard_layer(example.network(mesh), mesh)
    loss_of(expected(tensor(data)), tensor(data)).backward()
    norm = np.linalg.norm([np.linalg.norm(values(each.grad)) for each in expected.parameters()])
    adamw(paddle.optimizer, expected, paddle.nn.ClipGradByGlobalNorm(0.1)).step()
    expected = {name: values(each) for name, each in expected.named_parameters()}
    x = dist.shard_tensor(tensor(data), mesh, [Replicate()])
    spec = dist.auto_parallel.static.dist_input_spec.DistributedInputSpec.from_dtensor
    inputs = [[spec(x, "x")], [spec(x, "y")]]
    compiled = dist.to_static(
        model, None, loss_of, adamw(pm.optimizer, model, clip), input_spec=inputs
    )
    compiled.train()
    compiled(x, x)
    state = compiled.state_dict("param")
    assert clip.last_norm == pytest.approx(norm, rel=1e-5)
    assert_close([whole(state[name]) for name in expected], expected.values())

"""Fleet's own layers and optimizers, with no mark set by hand, against one process."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequences
from paddle.distributed.sharding import group_sharded_parallel

import paddle_moe as pm
from support.fleet_models import Job, own_part, start_of
from support.ranks import forget_fleet, init_fleet
from support.runs import Run, assert_follows
from support.tensors import tensor, values

pytestmark = pytest.mark.ranks(4, "fleet")
TP, PP, ZERO = {"mp_degree": 2}, {"pp_degree": 2}, {"sharding_degree": 2}
SPLIT = ZERO | {"split_param": True}
LAYOUTS = [TP | PP, TP | ZERO, TP | SPLIT, PP | ZERO, PP | SPLIT, PP | {"dp_degree": 2}]
each_layout = pytest.mark.parametrize("degrees", LAYOUTS, ids=str)


@each_layout
@pytest.mark.parametrize(
    ("dtype", "optimizers"),
    [
        ("float32", pm.optimizer),
        pytest.param("float32", paddle.optimizer, marks=pytest.mark.slow),
        ("bfloat16", pm.optimizer),
    ],
    ids=["fused", "stock", "bfloat16"],
)
def test_it_follows_one_process(degrees, dtype, optimizers):
    job = Job(dtype, **degrees).with_optimizer(optimizers)
    assert_follows(job.run(), *job.expected())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_interleaved_pipeline(dtype):
    job = Job(dtype, chunks=2, pp_degree=4).with_optimizer()
    assert "Interleave" in type(job.model).__name__ or "VPP" in type(job.model).__name__
    assert_follows(job.run(), *job.expected())


@each_layout
def test_a_float16_overflow_on_one_rank(degrees):
    job = Job("float16", **degrees).with_optimizer()
    before, weight = job.run(steps=[0]), job.layers.parameters()[-1]
    if dist.get_rank() == 3:
        weight.main_grad.fill_(np.inf)
    with pytest.warns(RuntimeWarning, match="step skipped"):
        skipped = job.run(steps=[1])
    assert all((skipped.weights[name] == each).all() for name, each in before.weights.items())
    assert job.scaler.state_dict()["scale"] == 128
    after = job.run(steps=[1, 2])
    assert_follows(Run(before.norms + after.norms, after.weights), *job.expected())


def test_weights_that_split_param_frees_between_steps_come_back_from_their_masters():
    """As PaddleFormers has it for experts in float8."""
    job = Job("bfloat16", **TP | SPLIT).with_optimizer()

    def step(index):
        job.backward(index)
        if index > 0:
            job.optimizer.clear_param_storage(-1)  # the color of weights that have none
        job.optimizer.step()
        job.optimizer.clear_grad()

    assert_follows(job.run(step), *job.expected())


def test_tensor_fusion():
    job = Job(settings={"sharding_configs": {"tensor_fusion": True}}, **TP | ZERO).with_optimizer()
    assert_follows(job.run(), *job.expected())


@pytest.mark.parametrize("reducer", ["fleet's hooks", "sync_gradients"])
def test_sequence_parallel_layers(reducer):
    def filled(up, down):
        model = nn.Sequential(up, nn.Tanh(), down)
        for (name, each), shape in zip(
            model.named_parameters(), [(4, 8), 8, (8, 4), 4], strict=True
        ):
            each.set_value(tensor(own_part(start_of(name, shape), each)))
        return model

    layout, x = init_fleet(mp_degree=2, dp_degree=2), tensor(start_of("x", (6, 2, 4)))
    whole = filled(nn.Linear(4, 8), nn.Linear(8, 4))
    (whole(x).square().sum() / 2).backward()
    model = filled(
        sequences.ColumnSequenceParallelLinear(4, 8, has_bias=True, gather_output=False),
        sequences.RowSequenceParallelLinear(8, 4, input_is_parallel=True),
    )
    clip = pm.ClipGradByGlobalNorm(np.inf, verify=True)
    optimizer = pm.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
    if reducer == "fleet's hooks":
        sequences.register_sequence_parallel_allreduce_hooks(model, 1, False)
        optimizer = fleet.distributed_optimizer(optimizer)
    own = x[:, layout.dp_rank : layout.dp_rank + 1].contiguous()
    model(sequences.ScatterOp.apply(own)).square().sum().backward()
    if reducer == "sync_gradients":
        pm.sync_gradients(model, layout)
    optimizer.step()
    expected = np.sqrt(sum(np.sum(values(each.grad) ** 2) for each in whole.parameters()))
    assert clip.last_norm == pytest.approx(expected, rel=1e-6)
    assert values(model[2].bias) == pytest.approx(values(whole[2].bias - whole[2].bias.grad), 1e-5)


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_group_sharded_parallel_is_refused_before_any_change(level, optimizers):
    forget_fleet()
    layer, x = nn.Linear(4, 4), paddle.ones([1, 4])
    optimizer = optimizers.AdamW(
        parameters=layer.parameters(), grad_clip=pm.ClipGradByGlobalNorm(1)
    )
    model, optimizer, _ = group_sharded_parallel(layer, optimizer, level)
    before = model(x)
    before.sum().backward()
    with pytest.raises(NotImplementedError, match="stages 2 and 3.* Use stage 1"):
        optimizer.step()
    assert model(x).tolist() == before.tolist()

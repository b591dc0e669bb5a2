"""Fleet's jobs resume, as the objects that `distributed_model` and `distributed_optimizer` give."""

from functools import partial

import paddle
import pytest
from paddle.distributed.fleet import meta_parallel

import paddle_moe as pm
from support.fleet_models import Job
from support.ranks import init_fleet
from support.runs import Run, assert_follows, assert_same
from support.tensors import values

pytestmark = pytest.mark.ranks(4, "fleet")
TP, PP, ZERO, DP = {"mp_degree": 2}, {"pp_degree": 2}, {"sharding_degree": 2}, {"dp_degree": 2}
SPLIT = ZERO | {"split_param": True}


slow = partial(pytest.param, marks=pytest.mark.slow)


def save(folder, job):
    pm.save_checkpoint(folder, job.model, job.optimizer, scaler=job.scaler)


def resumed(folder, job):
    for each in job.layers.parameters():
        each.set_value(paddle.zeros_like(each))
    pm.load_checkpoint(folder, job.model, job.optimizer, scaler=job.scaler)
    return job


@pytest.mark.parametrize(
    ("degrees", "dtype", "optimizers"),
    [
        (TP | PP, "float16", pm.optimizer),
        slow(TP | ZERO, "bfloat16", pm.optimizer),
        (TP | SPLIT, "bfloat16", pm.optimizer),
        slow(TP | SPLIT, "float32", paddle.optimizer),
        (PP | ZERO, "float32", paddle.optimizer),
        slow(PP | SPLIT, "float32", pm.optimizer),
        slow(PP | SPLIT, "bfloat16", paddle.optimizer),
        slow({"pp_degree": 4, "chunks": 2}, "float32", pm.optimizer),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_on_the_same_layout_bit_for_bit(shared_path, degrees, dtype, optimizers):
    job = Job(dtype, **degrees).with_optimizer(optimizers)
    before = job.run(steps=[0])
    save(shared_path, job)
    expected = job.run(steps=[1, 2])
    job = resumed(shared_path, Job(dtype, **degrees).with_optimizer(optimizers))
    run = job.run(steps=[1, 2])
    assert_same(run, expected)
    assert_follows(Run(before.norms + run.norms, run.weights), *job.expected())


@pytest.mark.parametrize("degrees", [slow(TP | ZERO), PP | SPLIT], ids=str)
def test_compact_state_is_right_under_fleets_slices(shared_path, degrees):
    job = Job("bfloat16", **degrees).with_optimizer(compact_state=True)
    before = job.run(steps=[0])
    save(shared_path, job)
    expected = job.run(steps=[1, 2])
    job = resumed(shared_path, Job("bfloat16", **degrees).with_optimizer(compact_state=True))
    assert_same(run := job.run(steps=[1, 2]), expected)
    assert_follows(Run(before.norms + run.norms, run.weights), *job.expected())


@pytest.mark.parametrize(
    "layouts",
    [
        [TP | SPLIT, TP | DP, TP | ZERO],
        slow([PP | ZERO, PP | SPLIT, PP | DP]),
        [{"sharding_degree": 4, "split_param": True}, ZERO | DP, {"dp_degree": 4}],
    ],
    ids=["tp", "pp", "neither"],
)
def test_on_other_degrees_of_data_parallelism_and_sharding(shared_path, layouts):
    norms = []
    for step, degrees in enumerate(layouts):
        job = Job(**degrees).with_optimizer()
        run = (resumed(shared_path, job) if step else job).run(steps=[step])
        save(shared_path, job)
        norms += run.norms
    assert_follows(Run(norms, run.weights), *job.expected())


def test_another_tp_needs_the_order_inside_the_columns(shared_path):
    def job(declares, **degrees):
        made = Job(**degrees)
        for block in made.layers.blocks if declares else ():
            for each in block.up.parameters():
                pm.sharding.declare_parts(each, 1)
        return made.with_optimizer()

    save(shared_path, job(False, **TP | DP))
    for degrees in ({"mp_degree": 4}, {"dp_degree": 4}):
        with pytest.raises(
            ValueError, match="up.weight' is sharded by fleet's layers.*declare_parts"
        ):
            resumed(shared_path, job(False, **degrees))
    norms = (first := job(True, **TP | SPLIT)).run(steps=[0]).norms
    save(shared_path, first)
    run = (second := resumed(shared_path, job(True, mp_degree=4))).run(steps=[1, 2])
    assert_follows(Run(norms + run.norms, run.weights), *second.expected())


def test_declared_parts_are_put_in_order():
    layout = init_fleet(**TP | DP)
    layer = meta_parallel.ColumnParallelLinear(1, 8, has_bias=False, gather_output=False)
    layer.weight.set_value(paddle.to_tensor([[0.0, 1, 4, 5]]) + 2 * layout.tp_rank)
    with pytest.raises(ValueError, match="may hold fused parts"):
        pm.gather_state_dict(layer, layout)
    pm.sharding.declare_parts(layer.weight, 2)
    assert values(pm.gather_state_dict(layer, layout)["weight"]).tolist() == [list(range(8))]


@pytest.mark.parametrize("saves_first", [False, True])
def test_weights_that_are_loaded_alone_hold_under_split_param(shared_path, saves_first):
    job = Job("bfloat16", **TP | SPLIT).with_optimizer(paddle.optimizer)
    pm.save_checkpoint(shared_path / "start", job.model)
    start = job.weights()
    moved = job.run(steps=[0, 1]).weights
    assert any((moved[name] != each).any() for name, each in start.items())
    pm.load_checkpoint(shared_path / "start", job.model)
    if saves_first:
        save(shared_path / "again", job)
    job.optimizer.set_lr(0.0)
    after = job.run(steps=[2]).weights
    assert all((after[name] == each).all() for name, each in start.items())

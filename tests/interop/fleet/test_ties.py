"""A weight that fleet's pipeline ties across stages."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import SharedLayerDesc, pipeline_parallel

import paddle_moe as pm
from support.fleet_models import ADAM, LIMIT, Block, Job, Table, Whole, batch_of, one_process
from support.ranks import counting_collectives, init_fleet
from support.runs import Run, assert_follows, assert_same
from support.tensors import tensor, values

pytestmark = pytest.mark.ranks(4, "fleet")
TP, ZERO = {"pp_degree": 2, "mp_degree": 2}, {"pp_degree": 2, "sharding_degree": 2}
SPLIT = ZERO | {"split_param": True}
each_layout = pytest.mark.parametrize("degrees", [TP, ZERO, SPLIT], ids=str)


@pytest.fixture
def unwatched(monkeypatch):
    """As before the first clip of a process is made, or on a Paddle without these hooks."""
    callbacks = pipeline_parallel.pipeline_parallel_callbacks_
    pm.ClipGradByGlobalNorm(1)
    monkeypatch.setattr(callbacks, "hooks", {location: [] for location in callbacks.hooks})


def test_paddles_own_clip_counts_it_twice_and_ours_once():
    def norm_by_a_step(clip):
        """SGD at rate 1 moves a weight by its gradient times the limit over the norm."""
        job = Job(**TP)
        job.backward(0)
        weight = job.layers.parameters()[-1]
        before, gradient = values(weight), values(weight.grad)
        inner = paddle.optimizer.SGD(1.0, job.layers.parameters(), grad_clip=clip)
        fleet.distributed_optimizer(inner).step()
        return LIMIT * np.linalg.norm(gradient) / np.linalg.norm(before - values(weight))

    whole = Whole(is_parallel=False)
    whole(*batch_of(0)).backward()
    norm, of_table = one_process()[0].norms[0], np.linalg.norm(values(whole.table.table.grad))
    assert of_table > norm / 2
    assert norm_by_a_step(pm.ClipGradByGlobalNorm(LIMIT)) == pytest.approx(norm, rel=1e-4)
    paddles = norm_by_a_step(paddle.nn.ClipGradByGlobalNorm(LIMIT))
    assert paddles == pytest.approx(np.hypot(norm, of_table), rel=1e-4)
    page = (Path(__file__).parents[3] / "docs/fleet.md").read_text()
    assert f"{paddles:.2f} where the norm is {norm:.2f}" in page


@each_layout
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_a_step_outside_train_batch(degrees, optimizers):
    job = Job(**degrees).with_optimizer(optimizers)
    assert_follows(job.run(job.step_by_hand), *job.expected())


def test_train_batch_alone_shows_the_tie(unwatched):
    job = Job(**SPLIT).with_optimizer()
    assert_follows(job.run(), *job.expected())


@each_layout
def test_a_pipeline_that_was_never_seen_is_refused_until_the_tie_is_declared(degrees, unwatched):
    job = Job(**degrees).with_optimizer()
    before = Run([], job.weights())
    with pytest.raises(ValueError, match="would count them twice.* is_firstly_shared=True"):
        job.step_by_hand(0)
    assert_same(Run([], job.weights()), before)
    job.optimizer.clear_grad()
    job.layers.shared_layers["table"].table.is_firstly_shared = job.layout.pp_rank == 0
    assert_follows(job.run(job.step_by_hand), *job.expected())


def test_an_overflow_in_the_first_step_does_not_hide_such_a_tie(unwatched):
    job = Job(**TP).with_optimizer()
    job.backward(0)
    job.layers.shared_layers["table"].table.grad.detach().fill_(np.inf)
    with pytest.warns(RuntimeWarning, match="step skipped"):
        job.optimizer.step()
    job.optimizer.clear_grad()
    with pytest.raises(ValueError, match="would count them twice"):
        job.step_by_hand(0)


def test_stages_of_ones_own_that_start_alike_are_not_taken_for_tied():
    layout = init_fleet(**TP)
    block, clip = Block(0), pm.ClipGradByGlobalNorm(np.inf, verify=True)
    optimizer = pm.optimizer.SGD(0.0, block.parameters(), grad_clip=clip)
    (block(tensor([range(8)])).sum() * (3 + layout.pp_rank)).backward()
    optimizer.step()
    with counting_collectives() as calls:
        optimizer.step()
    whole = Block(0, is_parallel=False)
    whole(tensor([range(8)])).sum().backward()
    expected = 5 * np.sqrt(sum(np.sum(values(each.grad) ** 2) for each in whole.parameters()))
    assert (clip.last_norm, calls) == (pytest.approx(expected, rel=1e-6), ["all_reduce"])


def test_a_mark_from_the_user_changes_nothing():
    job = Job(**TP).with_optimizer()
    job.layers.shared_layers["table"].table.is_firstly_shared = job.layout.pp_rank == 0
    assert_follows(job.run(), *job.expected())


@pytest.mark.parametrize("degrees", [TP, SPLIT], ids=str)
def test_with_the_color_that_sync_param_gives_it(degrees):
    job = Job(
        settings={"pp_configs": {"sync_param": degrees is TP, "sync_moment": True}}, **degrees
    )
    assert "shared_weight_name" in job.layers.shared_layers["table"].table.color
    assert_follows(job.with_optimizer().run(), *job.expected())


@pytest.mark.parametrize("way", ["sync_gradients", "DistributedOptimizer"])
def test_our_reducers_do_not_sum_it_again(way):
    job = Job(**(ZERO if way == "DistributedOptimizer" else {"pp_degree": 2, "dp_degree": 2}))
    job.clip = pm.ClipGradByGlobalNorm(LIMIT, verify=True)
    optimizer = pm.optimizer.AdamW(parameters=job.layers.parameters(), grad_clip=job.clip, **ADAM)
    if way == "DistributedOptimizer":
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, job.layout)

    def step(index):
        job.backward(index)
        if way == "sync_gradients":
            pm.sync_gradients(job.layers, job.layout)
        optimizer.step()
        optimizer.clear_grad()

    assert_follows(job.run(step), *job.expected())
    assert pm.check_replicas(job.layers, job.layout) == []


def test_the_exact_norm_and_adagc():
    clip = pm.ClipGradByGlobalNorm(LIMIT, exact=True, adaptive=pm.adaptive.AdaGC(), verify=True)
    job = Job(**SPLIT).with_optimizer(clip=clip)
    assert_follows(job.run(), *job.expected())


def test_a_resume(shared_path):
    def job():
        return Job("bfloat16", pp_degree=2, dp_degree=2).with_optimizer()

    first = job()
    first.run(steps=[0])
    pm.save_checkpoint(shared_path, first.model, first.optimizer)
    expected, second = first.run(steps=[1]), job()
    pm.load_checkpoint(shared_path, second.model, second.optimizer)
    assert_same(second.run(steps=[1]), expected)


def test_a_tie_over_three_stages_is_refused_since_fleet_sums_it_wrongly():
    def third_use(layer, x):
        return x + layer.table.mean(0)

    job = Job(middle=[SharedLayerDesc("table", Table, third_use, "table")], pp_degree=4)
    job.with_optimizer().backward(0)
    held = job.layers.shared_layers["table"].table if job.layout.pp_rank != 2 else None
    sums = []
    paddle.distributed.all_gather_object(sums, held is not None and held.grad.abs().sum().item())
    assert sums[0] == sums[3] != sums[1]
    with pytest.raises((NotImplementedError, RuntimeError), match="across 3 stages|rank raised"):
        job.optimizer.step()


def test_a_tie_inside_fused_tensors_is_refused():
    job = Job(settings={"sharding_configs": {"tensor_fusion": True}}, **ZERO).with_optimizer()
    with pytest.raises((NotImplementedError, RuntimeError), match="fuse_optimizer|rank raised"):
        job.step(0)
    settings = {"sharding_configs": {"tensor_fusion": True, "fuse_optimizer": False}}
    job = Job(settings=settings, **ZERO).with_optimizer()
    assert_follows(job.run(), *job.expected())

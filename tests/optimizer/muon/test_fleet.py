"""Muon under fleet's layers, pipeline, stage 1 and `split_param`."""

import functools

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.sharding import group_sharded_parallel

import paddle_moe as pm
from support import muon
from support.fleet_models import (
    ADAM,
    LIMIT,
    STEPS,
    VOCABULARY,
    WIDTH,
    Block,
    Job,
    Table,
    Whole,
    batch_of,
    loss_of,
    own_part,
)
from support.ranks import init_fleet, on_every_rank
from support.runs import Run, assert_follows, assert_same
from support.tensors import backward, bits, parameter, values

pytestmark = pytest.mark.ranks(4, "fleet")
TP, PP, ZERO, DP = {"mp_degree": 2}, {"pp_degree": 2}, {"sharding_degree": 2}, {"dp_degree": 2}
SPLIT = ZERO | {"split_param": True}
OPTIONS = {"kind": "Muon", "muon_extra_scale_factor": 0.02}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def one_process():
    def columns(name, shape):
        return muon.WHOLE if len(shape) == 2 and "table" not in name else None

    settings = (ADAM["learning_rate"], ADAM["weight_decay"], ADAM["epsilon"], LIMIT)
    rule = muon.Muon(columns, *settings, scale=lambda *sides: 0.02 * max(sides) ** 0.5)
    model, norms = Whole(is_parallel=False), []
    weights = dict(start := {each.label: values(each) for each in model.parameters()})
    for step in range(STEPS):
        for each in model.parameters():
            each.set_value(weights[each.label].astype("f"))
        model(*batch_of(step)).backward()
        norms.append(rule.step(weights, {p.label: values(p.grad) for p in model.parameters()}))
        model.clear_gradients()
    return norms, weights, start


def assert_right(job, run):
    norms, *whole = one_process()
    own = job.layers.parameters()
    end, start = ({p.label: own_part(each[p.label], p) for p in own} for each in whole)
    assert_follows(run, Run(norms, end), start, job.dtype)


@pytest.mark.parametrize(
    ("degrees", "dtype"),
    [
        (TP | SPLIT, "float32"),
        (PP | ZERO, "float32"),
        slow(TP | ZERO, "float32"),
        slow(TP | DP, "float32"),
        slow(TP | PP, "float16"),
        slow(PP | SPLIT, "float16"),
        slow({"dp_degree": 4}, "float32"),
        slow({"sharding_degree": 4, "split_param": True}, "float32"),
    ],
    ids=str,
)
def test_it_follows_float64(degrees, dtype):
    job = Job(dtype, **degrees).with_optimizer(**OPTIONS)
    assert_right(job, job.run())


@pytest.mark.slow
def test_across_checkpoints(shared_path):
    norms = []
    for step, degrees in enumerate([TP | SPLIT, TP | ZERO, TP | SPLIT]):
        job = Job(**degrees).with_optimizer(**OPTIONS)
        if step:
            pm.load_checkpoint(shared_path, job.model, job.optimizer)
        norms += (run := job.run(steps=[step])).norms
        pm.save_checkpoint(shared_path, job.model, job.optimizer)
    assert_right(job, Run(norms, run.weights))


@pytest.mark.slow
def test_compact_bfloat16_resumes_bit_for_bit(shared_path):
    job = Job("bfloat16", **TP | SPLIT).with_optimizer(compact_state=True, **OPTIONS)
    job.run(steps=[0])
    pm.save_checkpoint(shared_path, job.model, job.optimizer)
    expected = job.run(steps=[1, 2])
    job = Job("bfloat16", **TP | SPLIT).with_optimizer(compact_state=True, **OPTIONS)
    pm.load_checkpoint(shared_path, job.model, job.optimizer)
    assert_same(job.run(steps=[1, 2]), expected)
    assert expected.norms == pytest.approx(one_process()[0][1:], rel=2**-5)


@pytest.mark.parametrize("split_param", [False, True])
@pytest.mark.parametrize("groups", [1, 4])
def test_declared_parts_in_a_column_parallel_layer(groups, split_param):
    """Under stage 1, one of the two ranks has no parameter at all."""
    layout = init_fleet(split_param, **TP | ZERO)
    layer = meta_parallel.ColumnParallelLinear(70, 16, has_bias=False, gather_output=False)
    layer.weight.set_value(np.zeros((70, 8), "f"))
    pm.sharding.declare_parts(layer.weight, [2, 1, 1], groups=groups)
    owners = np.tile(np.repeat([0, 0, 1, 2], 4 // groups), groups)
    columns = [np.flatnonzero(owners == part) for part in range(3)]
    halves = columns if groups == 1 else [np.arange(16)]
    own = np.concatenate([np.split(each, 2)[layout.tp_rank] for each in halves])
    optimizer = fleet.distributed_optimizer(pm.optimizer.Muon(0.02, layer))
    backward(layer.weight, (gradient := np.random.default_rng(0).normal(size=(70, 16)))[:, own])
    optimizer.step()
    muon.Muon(lambda *_: columns).step(weights := {"weight": 0}, {"weight": gradient})
    muon.assert_moved_alike(pm.gather_state_dict(layer, layout), weights, {"weight": 0})
    assert "Muon, 1 of [70, 8] + 2 of [70, 4]" in pm.describe(layer, layout)


def test_tensor_fusion_is_refused():
    job = Job(settings={"sharding_configs": {"tensor_fusion": True}}, **ZERO | DP)
    before = job.weights()
    with pytest.raises(NotImplementedError, match="Turn off fleet's tensor_fusion"):
        job.with_optimizer(**OPTIONS).run()
    assert_same(Run([], job.weights()), Run([], before))


def test_later_stages_of_zero_are_refused():
    layout, layer = init_fleet(sharding_degree=4), paddle.nn.Linear(8, 8)
    optimizer = pm.optimizer.Muon(0.02, layer)
    model, optimizer, _ = group_sharded_parallel(
        layer, optimizer, "os_g", group=layout.sharding_group
    )
    model(paddle.ones([2, 8])).sum().backward()
    with pytest.raises(NotImplementedError, match="ZeRO stages 2 and 3"):
        optimizer.step()


def test_unmarked_shards_are_refused_without_a_clip_too():
    layout = init_fleet(mp_degree=4)
    shard = parameter(np.ones((3, 4)), weight=np.full((3, 4), layout.tp_rank))
    with pytest.raises(
        ValueError, match="differs between ranks 0 and 1, which should hold replicas"
    ):
        pm.optimizer.Muon(0.02, [shard, parameter([1], is_distributed=True)]).step()
    assert (values(shard) == layout.tp_rank).all()


@pytest.mark.parametrize("marks", [{}, {"is_expert": True}, {"no_sync": True}], ids=str)
def test_replicas_that_nothing_has_reduced_keep_their_own_updates(marks):
    layout = init_fleet(**TP | DP)
    layer = meta_parallel.ColumnParallelLinear(6, 8, has_bias=False, gather_output=False)
    layer.weight.set_value(np.zeros((6, 4), "f"))
    vars(layer.weight).update(marks)
    gradient = np.random.default_rng(layout.dp_rank).normal(size=(6, 8))
    backward(layer.weight, own_part(gradient, layer.weight))
    pm.optimizer.Muon(0.02, layer).step()
    muon.Muon().step(weights := {"": 0}, {"": gradient})
    muon.assert_moved_alike({"": layer.weight}, {"": own_part(weights[""], layer.weight)}, {"": 0})
    if layout.rank == 0:  # and so may step a model of its own
        pm.optimizer.Muon(0.02, [own := parameter(gradient)]).step()
        muon.assert_moved_alike({"": own}, weights, {"": 0})


@pytest.mark.parametrize("split_param", [False, True])
def test_a_weight_is_frozen_on_the_way(split_param):
    init_fleet(split_param, **TP | ZERO)
    own = {name: parameter(weight=np.zeros((20, 30))) for name in "abc"}
    optimizer = fleet.distributed_optimizer(pm.optimizer.Muon(0.02, list(own.values())))
    weights, rule = dict.fromkeys(own, 0), muon.Muon()
    for step, trained in enumerate(("abc", "bc")):
        own["a"].stop_gradient = "a" not in trained
        drawn = {n: np.random.default_rng([step, ord(n)]).normal(size=(20, 30)) for n in trained}
        for name, gradient in drawn.items():
            backward(own[name], gradient)
        optimizer.step()
        optimizer.clear_grad()
        rule.step(weights, drawn)
    muon.assert_moved_alike(own, weights, dict.fromkeys(own, 0))


def test_a_head_is_known_by_its_tie():
    """With no names and no clip, either of which would show it too."""

    class Logits(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = self.create_parameter([VOCABULARY, WIDTH])

        def forward(self, x):
            return paddle.matmul(x, self.table, transpose_y=True)

    layout = init_fleet(settings={"pipeline_configs": {"micro_batch_size": 4}}, **PP | DP)
    ends = [meta_parallel.SharedLayerDesc("tie", each, None, "table") for each in (Table, Logits)]
    blocks = [meta_parallel.LayerDesc(Block, index) for index in range(2)]
    layers = meta_parallel.PipelineLayer([ends[0], *blocks, ends[1]], 2, loss_fn=loss_of)
    model, inner = fleet.distributed_model(layers), pm.optimizer.Muon(0.02, layers.parameters())
    model.train_batch(batch_of(0, layout.dp_rank, 2), fleet.distributed_optimizer(inner))
    table = layers.shared_layers["tie"].table
    assert "moment2" in inner.rule_state.of(table) and len(set(on_every_rank(bits(table)))) == 1

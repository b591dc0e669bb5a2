"""DistributedOptimizer follows the one-process run on any layout."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.comm import collectives
from support.models import assert_close, ids, own_slice, state_bits, tiny_gpt2
from support.ranks import counting_collectives, mine
from support.stages import Stages
from support.tensors import backward, parameter, values
from support.zero import distributed

four = pytest.mark.ranks(4)
LAYOUTS = [
    {},
    {"sharding": 2},
    {"sharding": 4},
    {"ep": 2},
    {"ep": 2, "sharding": 2},
    {"ep": 2, "sharding": 4},
    {"ep": 4, "sharding": 4},
    {"tp": 2, "sharding": 2},
    {"tp": 2, "ep": 2, "sharding": 2},
    {"tp": 2, "ep": 2, "expert_tp": 1, "sharding": 2},
    {"ep": 2, "expert_tp": 2, "sharding": 4},
]


def job(layout, wrapped=True, seed=0):
    """With all the options that must hold inside a slice."""
    model = tiny_gpt2(seed, experts=4, n_layer=1)
    model = model if layout is None else pm.shard_model(model, layout)
    names = {each.name: name for name, each in model.named_parameters()}
    model.transformer.ln_f.weight.need_clip = False
    groups = pm.create_param_groups(model, 0.1)
    groups[-1].update(learning_rate=0.5, beta1=0.7)
    labels = {
        "labels": ["attn", "rest"],
        "label_func": lambda p: "attn" if "attn" in names[p.name] else "rest",
    }
    clip = pm.ClipGradByGlobalNorm(0.5, layout=None if wrapped else layout or pm.Layout(), **labels)
    optimizer = pm.optimizer.AdamW(
        paddle.optimizer.lr.StepDecay(0.05, 1, 0.8),
        epsilon=1e-3,
        parameters=groups,
        grad_clip=clip,
        lr_ratio=lambda each: 0.5 if "wte" in names[each.name] else 1,
        apply_decay_param_fun=lambda name: "bias" not in names[name],
    )
    return (
        model,
        pm.optimizer.DistributedOptimizer(optimizer, layout) if wrapped else optimizer,
        clip,
    )


def train(model, optimizer, clip, layout, steps):
    norms, is_wrapped = [], hasattr(optimizer, "no_sync")
    for step in steps:
        for part in (0, 1):
            batch = ids(2 * step + part)
            batch = batch if layout is None else own_slice(batch, layout)
            with optimizer.no_sync() if is_wrapped and part == 0 else nullcontext():
                output = model(batch, labels=batch)
                ((output.loss + output.aux_loss) / 2).backward()
        if layout is not None and not is_wrapped:
            pm.sync_gradients(model, layout)
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
        norms.append([clip.last_norm, *clip.norms.values()])
    return norms, model.state_dict() if layout is None else pm.gather_state_dict(model, layout)


@cache
def one_process():
    """Each rank runs it alone."""
    return train(*job(None, wrapped=False), None, range(4))


@four
@pytest.mark.parametrize("degrees", LAYOUTS, ids=str)
def test_norms_and_weights_are_those_of_one_process(degrees, timing):
    layout = pm.Layout(**degrees)
    model, *rest = job(layout)
    norms, weights = train(model, *rest, layout, range(4))
    np.testing.assert_allclose(norms, one_process()[0], rtol=1e-5)
    assert_close(weights, one_process()[1])
    assert pm.check_replicas(model, layout) == []


@four
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"ep": 2, "sharding": 4}, {"ep": 2, "sharding": 4}),
        ({"tp": 2, "ep": 2, "sharding": 2}, {"sharding": 4}),
        ({"sharding": 2}, {"tp": 2, "plain": True}),
        ({"ep": 4, "plain": True}, {"tp": 2, "ep": 2, "expert_tp": 1, "sharding": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("steps_before", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_checkpoints_go_between_layouts_with_and_without_it(
    shared_path, saved, loaded, steps_before
):
    def make(degrees, seed):
        layout = pm.Layout(**{name: each for name, each in degrees.items() if name != "plain"})
        return *job(layout, "plain" not in degrees, seed), layout

    first, second = make(saved, 0), make(loaded, 1)
    train(*first, range(2))
    train(*second, range(steps_before))
    pm.save_checkpoint(shared_path, *first[:2])
    pm.load_checkpoint(shared_path, *second[:2])
    norms, weights = train(*second, range(2, 4))
    np.testing.assert_allclose(norms, one_process()[0][2:], rtol=1e-5)
    assert_close(weights, one_process()[1])
    assert saved != loaded or state_bits(weights) == state_bits(train(*first, range(2, 4))[1])


@four
@pytest.mark.parametrize("degrees", [{"sharding": 2}, {"ep": 2, "sharding": 2}], ids=str)
def test_tied_stages(shared_path, degrees, timing):
    def run(layout, steps, seed=0, load=False):
        model, clip = (
            Stages(layout, layout.pp_rank if layout.pp > 1 else None, seed),
            pm.ClipGradByGlobalNorm(0.05),
        )
        optimizer, norms = (
            distributed(model.parameters(), layout, "AdamW", 0.05, clip, epsilon=1e-3),
            [],
        )
        if load:
            pm.load_checkpoint(shared_path, model, optimizer)
        for step in steps:
            model.backward(own_slice(ids(step) % 8, layout), layout)
            optimizer.step()
            optimizer.clear_grad()
            norms.append(clip.last_norm)
        assert pm.check_replicas(model, layout) == []
        pm.save_checkpoint(shared_path, model, optimizer)
        return norms

    expected = run(pm.Layout(), range(5))
    norms = run(pm.Layout(pp=2, **degrees), range(3)) + run(pm.Layout(), range(3, 5), 1, load=True)
    np.testing.assert_allclose(norms, expected, rtol=1e-5)


@pytest.mark.ranks(6)
def test_replicas_of_an_expert_that_are_sliced_in_different_ways(shared_path, random):
    layout, gradients = pm.Layout(ep=2, sharding=3), random.normal(size=(6, 300))
    holder = paddle.nn.ParameterList([parameter(weight=np.zeros(300), is_expert=True)])
    clip = pm.ClipGradByGlobalNorm(np.inf)
    optimizer = distributed(holder.parameters(), layout, clip=clip)
    backward(holder[0], gradients[layout.rank])
    optimizer.step()
    means = gradients.reshape(3, 2, 300).sum(0) / 6
    np.testing.assert_allclose(values(holder[0]), -means[layout.ep_rank], atol=1e-6)
    assert clip.last_norm == pytest.approx(np.linalg.norm(means), rel=1e-6)


@four
@pytest.mark.parametrize("sharding", [1, 2, 4])
@pytest.mark.parametrize("clip", [None, "ours", "by value"])
def test_a_nan_on_one_rank_skips_the_step_on_all(sharding, clip, timing):
    weights = [parameter(weight=np.zeros(500)) for _ in range(3)]
    clips = {"ours": pm.ClipGradByGlobalNorm(np.inf), "by value": paddle.nn.ClipGradByValue(9)}
    optimizer = distributed(weights, pm.Layout(sharding=sharding), clip=clips.get(clip))
    for last, after in [(1, -1), (mine(1, 1, np.nan, 1), -1), (1, -2)]:
        is_skipped = after == -1 and weights[0][0].item() == -1
        sum(
            (each * paddle.to_tensor([1.0] * 499 + [float(last)])).sum() for each in weights
        ).backward()
        with pytest.warns(RuntimeWarning, match="step skipped") if is_skipped else nullcontext():
            optimizer.step()
        optimizer.clear_grad()
        assert {value for each in weights for value in each.tolist()} == {after}


@four
@pytest.mark.parametrize(("sharding", "per_bucket"), [(1, 1), (2, 3), (4, 2)])
def test_a_steady_step_makes_the_buckets_collectives_and_two_more(
    sharding, per_bucket, monkeypatch
):
    weights = [parameter(weight=np.zeros(5)) for _ in range(50)]
    optimizer = distributed(weights, pm.Layout(sharding=sharding), clip=pm.ClipGradByGlobalNorm(1))
    for step in range(5):
        if step == 3:  # the first steps also compare the weights
            monkeypatch.setattr(collectives, "all_gather_bytes", None)
        with counting_collectives() as calls:
            sum(each.sum() for each in weights[step:]).backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
    assert len(calls) == per_bucket + len(["the handshake", "the clip"])

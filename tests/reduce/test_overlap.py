"""Gradients that are cleared, edited or handed on: the same with overlap as without."""

import gc
import time
import weakref

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from paddle_moe.reduce import overlap
from support.models import (
    linears_around_experts,
    one_process_norm,
    run_backward,
    tiny_gpt2,
)
from support.ranks import counting_collectives, mine
from support.tensors import backward, pairs, parameter, tensor, values
from support.zero import ONES, distributed

pytestmark = pytest.mark.ranks(2)
with_overlap = pytest.mark.fake_gpu


@pytest.fixture(params=[1, 2], ids=["whole", "ZeRO"])
def layout(request, timing):
    return lambda: pm.Layout(sharding=request.param)


def steady(layout, count=1, start=0, dtype="float32", **options):
    """Weights, and their optimizer after two steps that have moved nothing."""
    weights = [parameter(None, dtype, weight=start * ONES) for _ in range(count)]
    optimizer = distributed(weights, layout, rate=0.0, **options)
    for _ in range(2):
        give(weights, 0)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    optimizer.set_lr(1.0)
    return weights, optimizer


def give(weights, size):
    gradients = [tensor(size * ONES).astype(each.dtype) for each in weights]
    paddle.autograd.backward([each.clone() for each in weights], gradients)


def ends(weights):
    return [np.unique(values(each)).item() for each in weights]


def test_a_rank_drops_its_batch(layout):
    weights, optimizer = steady(layout())
    give(weights, mine(2, 1000))
    mine(lambda: None, optimizer.clear_grad)()
    optimizer.step()
    assert ends(weights) == [-1]


def test_a_rank_fails_in_backward_and_tries_again(layout):
    def fail(_):
        raise ArithmeticError("Out of memory")

    weights, optimizer = steady(layout(), 4)
    if mine(False, True):
        (first := weights[0] * 1).register_hook(fail)
        with pytest.raises((ArithmeticError, OSError), match="Out of memory"):
            (((first + weights[1]) + weights[2]) + weights[3]).sum().backward()
        optimizer.clear_grad()
    give(weights, mine(1, 3))
    optimizer.step()
    assert ends(weights) == [-2] * 4


@pytest.mark.parametrize("mishap", ["leaves out backward", "fails in it", "is late"])
def test_a_rank_has_a_mishap_and_joins_a_collective_of_the_users(layout, mishap, monkeypatch):
    def fail(_):
        raise ArithmeticError("Out of memory")

    def go_wrong():
        if mishap == "is late":
            time.sleep(0.2)
            return give(weights, 0)
        if mishap == "fails in it":
            (first := weights[0] * 1).register_hook(fail)
            with pytest.raises((ArithmeticError, OSError), match="Out of memory"):
                (first + weights[1] * 1).sum().backward()
        return optimizer.clear_grad()

    monkeypatch.setattr(overlap, "PATIENCE", 0.05)
    weights, optimizer = steady(layout(), 2)
    for step in range(7):
        go_wrong() if step in (1, 2, 4) and mine(False, True) else give(weights, 2)
        dist.all_reduce(count := paddle.ones([1]))
        assert count.item() == 2
        optimizer.step()
        optimizer.clear_grad()
    assert ends(weights) == [-11, -11]


@pytest.mark.parametrize("left_out", [0, 1, 2])
@pytest.mark.parametrize("loss_of_each", [False, True])
def test_a_rank_leaves_out_one_of_its_micro_batches(layout, left_out, loss_of_each, monkeypatch):
    """Without no_sync. The second weight gets its gradient from the first micro-batch alone."""
    monkeypatch.setattr(overlap, "PATIENCE", 0.05)
    weights = [parameter(weight=0 * ONES) for _ in range(4)]
    optimizer = distributed(weights, layout())
    for step in range(6):
        for number in range(3):
            if not (step in (2, 3) and number == left_out and mine(False, True)):
                give(weights if number == 0 else weights[::2], 2)
            if loss_of_each or number == 2:
                dist.all_reduce(count := paddle.ones([1]))
                assert count.item() == 2
        optimizer.step()
        optimizer.clear_grad()
    assert ends(weights) == [-34, -10 if left_out == 0 else -12] * 2


@with_overlap
def test_the_last_of_several_backward_passes_overlaps():
    weights = [parameter(weight=0 * ONES) for _ in range(2)]
    optimizer = distributed(weights, pm.Layout())
    for _ in range(3):
        with counting_collectives() as in_first:
            give(weights, 2)
        with counting_collectives() as in_last:
            give(weights, 2)
        optimizer.step()
        optimizer.clear_grad()
    assert in_first == [] and in_last == ["reduce_scatter_tensor"] and ends(weights) == [-12] * 2


def test_each_rank_leaves_out_another_of_two_equal_weights():
    with paddle.utils.unique_name.guard():  # as in a job whose ranks have built the same layers
        layers = [paddle.nn.Linear(2, 2) for _ in range(2)]
        with pytest.raises(ValueError, match="list different parameters"):
            pm.sync_gradients([mine(*layers).bias], pm.Layout())


def test_each_rank_scales_its_own_in_place(layout):
    [weight], optimizer = steady(layout())
    give([weight], size := mine(2, 0.5))
    with paddle.no_grad():
        weight.grad.scale_(1 / size)
    optimizer.step()
    assert ends([weight]) == [-1]


@pytest.mark.parametrize("made", ["before", "between"])
def test_two_wrappers_step_one_gradient_in_turn(layout, made):
    weights, first = steady(own := layout())
    second = distributed(weights, own) if made == "before" else None
    give(weights, 2)
    first.step()
    (second or distributed(weights, own)).step()
    assert ends(weights) == [-4]


def test_a_new_plan_does_not_step_weights_without_a_gradient(layout):
    weights, optimizer = steady(layout(), 3, start=1, weight_decay=0.5)
    give(weights[:1], 1)
    weights[2].stop_gradient = True
    optimizer.step()
    assert ends(weights) == [-0.5, 1, 1]


@pytest.mark.parametrize("steps_before", [True, False])
@pytest.mark.parametrize("way", ["wrapper", "sync_gradients", "sync_gradients of the trainable"])
def test_each_rank_freezes_another_weight(layout, way, steps_before):
    own, weights = layout(), [parameter(weight=n * ONES * (not steps_before)) for n in (1, 2)]

    def reduce():
        if way == "wrapper":
            return distributed(weights, own, rate=0.0).step()
        given = [each for each in weights if way == "sync_gradients" or not each.stop_gradient]
        return pm.sync_gradients(given, own)

    if steps_before:
        reduce()
    give(weights, 1)
    mine(*weights).stop_gradient = True
    with pytest.raises(ValueError, match="list different parameters|has different values"):
        reduce()


def test_a_sync_after_each_micro_batch_fills_a_cleared_gradient_for_good(timing):
    weight, layout = parameter(weight=0 * ONES), pm.Layout()
    optimizer = pm.optimizer.SGD(1.0, [weight])
    give([weight], 0)
    optimizer.clear_grad()
    for size in (mine(4, None), 1):
        size is None or backward(weight, size * ONES)
        pm.sync_gradients([weight], layout)
    optimizer.step()
    assert ends([weight]) == [-3]


@pytest.mark.parametrize("recomputes", [False, True])
def test_two_backwards_and_a_weight_that_one_rank_uses_once(timing, recomputes):
    def run(is_wrapped):
        layout = pm.Layout(ep=2)
        model = linears_around_experts(layout)
        optimizer = pm.optimizer.SGD(0.1, model.parameters())
        optimizer = (
            pm.optimizer.DistributedOptimizer(optimizer, layout) if is_wrapped else optimizer
        )
        for step, part in np.ndindex(5, 2):
            x = model[0](paddle.full([3, 32], mine(0.1, 0.2)))
            x = model[2](recompute(model[1], x) if recomputes else model[1](x))
            (model[3](x) if (layout.rank, part) == (0, step // 3) else x).mean().backward()
            if part:
                is_wrapped or pm.sync_gradients(model, layout)
                optimizer.step()
                optimizer.clear_grad()
        return list(map(values, model.parameters()))

    for ours, theirs in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_old_buckets_are_freed_without_the_garbage_collector(layout, dtype, monkeypatch):
    def noting(bucket, *arguments):
        made.append(weakref.ref(bucket))
        make(bucket, *arguments)

    made, make = [], pm.reduce.buckets.FlatBucket.__init__
    monkeypatch.setattr(pm.reduce.buckets.FlatBucket, "__init__", noting)
    gc.disable()
    try:
        weights, optimizer = steady(layout(), 2, dtype=dtype)
        count = len(made)
        for _ in range(10):
            weights[1].stop_gradient = not weights[1].stop_gradient
            give([each for each in weights if not each.stop_gradient], 1)
            optimizer.step()
            optimizer.clear_grad()
        assert len(made) > 10 and sum(each() is not None for each in made) == count
        del weights, optimizer
        assert not any(each() for each in made)
    finally:
        gc.enable()


@pytest.mark.fake_gpu
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "in groups", "with a scaler"])
def test_a_stock_optimizer_steps_while_the_wrapper_is_still_there(kind):
    weights, wrapper = steady(pm.Layout(), dtype="bfloat16")
    given = [{"params": weights}] if kind == "in groups" else weights
    make = paddle.optimizer.AdamW if kind == "AdamW" else paddle.optimizer.SGD
    stock = make(1.0, parameters=given, weight_decay=0.0, multi_precision=True)
    with paddle.amp.auto_cast(dtype="float16"):
        scaler = paddle.amp.GradScaler(kind == "with a scaler", init_loss_scaling=4)
    for step in (1, 2):
        give(weights, 4 if kind == "with a scaler" else 1)
        scaler.step(stock)
        scaler.update()
        stock.clear_grad()
        assert ends(weights) == [-step]
    give(weights, mine(1, 3))
    wrapper.step()
    assert ends(weights) == [-4]


def test_a_plain_optimizer_is_refused_the_slices_that_zero_has_left(timing):
    weights, wrapper = steady(pm.Layout(sharding=2))
    give(weights, 1)
    wrapper.step()
    for package in (paddle, pm):
        with pytest.raises(RuntimeError, match="has not been through sync_gradients"):
            package.optimizer.SGD(1.0, weights).step()
    assert ends(weights) == [-1]


@with_overlap
def test_a_wrapper_that_only_one_rank_has_dropped():
    weights, kept = steady(layout := pm.Layout(), 2)
    kept = mine(None, kept)
    plain = pm.optimizer.SGD(1.0, weights)
    for _ in range(3):
        give(weights, mine(1, 3))
        pm.sync_gradients(weights, layout)
        plain.step()
        plain.clear_grad()
    assert ends(weights) == [-6, -6]


def calls_of_step(weights, step, edit=lambda: None):
    with counting_collectives() as in_backward:
        give(weights, mine(1, 3))
    edit()
    with counting_collectives() as in_step:
        step()
    return in_backward, in_step


@with_overlap
@pytest.mark.parametrize("scales", [False, True])
def test_a_bucket_that_nothing_has_touched_travels_once(scales):
    weights, optimizer = steady(pm.Layout())
    with paddle.amp.auto_cast(dtype="float16"):
        scaler = paddle.amp.GradScaler(scales, init_loss_scaling=2)
    in_backward, in_step = calls_of_step(weights, lambda: scaler.step(optimizer))
    assert (
        in_backward == ["reduce_scatter_tensor"] and in_step.count("all_reduce") == 1
    )  # the clip's
    assert ends(weights) == [-1 if scales else -2]


@with_overlap
def test_overlap_rests_in_a_loop_that_always_edits(monkeypatch):
    monkeypatch.setattr(overlap, "_RESTING_STEPS", 2)
    monkeypatch.setattr(overlap, "_WASTED_STEPS", 3)
    [weight], optimizer = steady(pm.Layout())
    started = []
    for _ in range(7):
        calls = calls_of_step([weight], optimizer.step, lambda: pm.ops.scale_([weight.grad], 2))
        started.append(bool(calls[0]))
        optimizer.clear_grad()
    assert started == [True] * 3 + [False] * 2 + [True] * 2 and ends([weight]) == [-28]


@with_overlap
def test_a_job_that_only_one_rank_has_freed_holds_up_no_later_one():
    layout = pm.Layout(ep=2)
    kept = [steady(pm.Layout())]
    mine(kept, []).clear()
    gc.collect()
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    run_backward(model, layout)
    pm.sync_gradients(model, layout)
    clip = pm.ClipGradByGlobalNorm(1)
    clip(pairs(model.parameters()))
    assert clip.last_norm == pytest.approx(one_process_norm(4), rel=1e-6)

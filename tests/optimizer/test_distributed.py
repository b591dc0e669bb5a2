"""How DistributedOptimizer gathers, reduces and clears the gradients of a step."""

import gc
import sys

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from paddle_moe.comm import collectives
from support.models import linears_around_experts
from support.ranks import counting_collectives, mine
from support.tensors import parameter, set_gradient, tensor, values
from support.zero import ONES, Job, distributed

two = pytest.mark.ranks(2)
Clip = pm.ClipGradByGlobalNorm


@two
def test_a_second_backward_outside_no_sync(make):
    job = make()
    job.backward(1)
    job.backward(2, which=[0, 1])
    job.step()
    assert job.moved() == [3, 3, 1, 1]


@two
@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("by", ["the model", "the inner optimizer", "the wrapper"])
def test_every_way_to_clear_gradients(make, by, set_to_zero):
    job = make()
    if by == "the model" and paddle.__version__ < "3":
        pytest.skip("Paddle 2.6 has no set_to_zero there")
    clear = {"the model": job.model.clear_gradients, "the wrapper": job.optimizer.clear_grad}.get(
        by, job.optimizer._inner_opt.clear_grad
    )
    for which in ([0, 1, 2, 3], [0, 1], [0, 1, 2, 3]):
        job.backward(8)  # a batch that is dropped
        clear(set_to_zero)
        job.backward(1, which)
        job.optimizer.step()
        clear(set_to_zero)
    assert job.moved() == [3, 3, 2, 2]


@two
def test_gradients_that_are_not_cleared_go_on_adding_up(make):
    job = make()
    for _ in range(2):
        job.backward(1, which=[0, 1])
        job.optimizer.step()
    assert job.moved() == [3, 3, 0, 0]


@two
def test_a_step_on_the_last_steps_slices_is_refused(timing):
    job = Job(pm.Layout(sharding=2))
    job.backward(1)
    job.optimizer.step()
    with pytest.raises(RuntimeError, match="been through a step. Call optimizer.clear_grad"):
        job.optimizer.step()
    job.model.clear_gradients()
    job.optimizer.step()
    assert job.moved() == [1] * 4


@two
def test_gradients_that_are_set_by_hand(layout, timing):
    job = Job(layout())
    job.backward(1)
    set_gradient(job.model[0], mine(2, 6) * ONES)
    job.optimizer.step()
    for each in job.model:
        set_gradient(each, ONES)
    job.optimizer.step()
    assert job.moved() == [5, 2, 2, 2]


@two
def test_half_gradients_accumulate_in_float32_if_asked_and_are_always_summed_in_it():
    layout = pm.Layout(sharding=2)
    narrow, wide = (parameter(None, "float16", weight=[0]) for _ in range(2))
    optimizers = distributed([narrow], layout), distributed([wide], layout, grad_dtype="float32")
    for weight, gradient in [(narrow, 49152), *[(wide, 2048), (wide, 1), (wide, 1)]]:
        weight.clone().backward(tensor([gradient], "float16"))
    assert wide.grad is None and wide.main_grad.item() == 2050
    for each in optimizers:
        each.step()
    assert (values(narrow), values(wide)) == (-49152, -2050)


@two
@pytest.mark.parametrize("set_to_zero", [True, False])
def test_parameters_that_some_or_all_ranks_did_not_use(layout, timing, set_to_zero):
    weights, twins = ([parameter(weight=ONES) for _ in range(4)] for _ in range(2))
    optimizer = distributed(weights, layout(), "AdamW", 0.1, weight_decay=0.5)
    stock = paddle.optimizer.AdamW(0.1, parameters=twins, weight_decay=0.5)
    for by_rank in ([[0, 1], [0]], [[0], [0, 1]], [[0], [0]], [[2], [0]], [[0, 2], [1]]):
        sum(weights[n].sum() for n in mine(*by_rank)).backward()
        sum(twins[n].sum() / 2 for own in by_rank for n in own).backward()
        for each in (optimizer, stock):
            each.step()
            each.clear_grad(set_to_zero)
    np.testing.assert_allclose(list(map(values, weights)), list(map(values, twins)), rtol=1e-6)
    assert weights[3].tolist() == ONES.tolist() and weights[3].grad is None


@two
@pytest.mark.parametrize("recomputes", [False, True])
def test_buckets_start_in_backward_though_ranks_use_different_weights(timing, recomputes):
    def run(wrapped):
        layout = pm.Layout(ep=2)
        model = linears_around_experts(layout)
        optimizer = pm.optimizer.SGD(0.1, model.parameters())
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout) if wrapped else optimizer
        for step in range(4):
            x = model[0](paddle.full([3, 32], mine(0.1, 0.2)))
            x = model[1](model[3](x) if step == 3 and layout.rank == 0 else x)
            x = recompute(model[2], x) if recomputes else model[2](x)
            x = model[3](x) if layout.rank == step % 2 else x
            with counting_collectives() as calls:
                x.mean().backward()
            if not wrapped:
                pm.sync_gradients(model, layout)
            optimizer.step()
            optimizer.clear_grad()
        return list(map(values, model.parameters())), calls

    (weights, calls), (expected, plain_calls) = run(True), run(False)
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert "reduce_scatter_tensor" not in plain_calls
    assert (calls[0] == calls[-1] == "reduce_scatter_tensor") == (timing == "overlapping")


@two
def test_nothing_starts_inside_no_sync(make):
    job = make()
    with counting_collectives() as calls, job.optimizer.no_sync():
        job.backward(1)
    job.step()
    assert not calls and job.moved() == [1] * 4


@two
@pytest.mark.parametrize("fault", ["lr_ratio", "label_func", "a gradient", "a parameter"])
def test_a_rank_that_refuses_takes_the_others_along_and_nothing_is_lost(layout, timing, fault):
    def asked(value):
        if is_faulty:
            raise ValueError("Not now")
        return value

    is_faulty, weights = False, [parameter(weight=0 * ONES) for _ in range(3)]
    clip = Clip(
        np.inf, labels=["a"], label_func=lambda _: asked("a") if fault == "label_func" else "a"
    )
    ratio = (lambda _: asked(1)) if fault == "lr_ratio" else None
    optimizer = distributed(weights, layout(), "AdamW", clip=clip, lr_ratio=ratio)
    for _ in range(2):
        sum(each.sum() * 0 for each in weights).backward()
        optimizer.step()
        optimizer.clear_grad()
    sum(each.sum() * mine(1, 3) for each in weights).backward()
    if is_faulty := mine(False, True):
        weights[0].note = "an attribute that makes the functions be asked again"
        if fault == "a gradient":
            set_gradient(weights[0], [1])
        weights[1].stop_gradient = fault == "a parameter"
    with pytest.raises(
        ValueError, match="Not now|must be a dense tensor of its 400|should hold replicas"
    ):
        optimizer.step()
    assert all(each.tolist() == [0] * 400 for each in weights)
    if fault == "a gradient":
        set_gradient(weights[0], mine(1, 3) * ONES)
    is_faulty = weights[1].stop_gradient = False
    optimizer.step()
    assert clip.last_norm == pytest.approx(2 * 1200**0.5)


@two
@pytest.mark.parametrize("call", ["step", "sync_gradients"])
@pytest.mark.parametrize("degrees", [{"sharding": 2}, {"ep": 2}, {"tp": 2}], ids=str)
def test_a_steady_step_runs_no_python_for_each_tensor(call, degrees, monkeypatch):
    def lines_run(count):
        layout, lines = pm.Layout(**degrees), []
        weights = [parameter(weight=[0], is_expert=n % 2 == 0) for n in range(count)]
        inner = pm.optimizer.AdamW(parameters=weights, grad_clip=Clip(1, layout=layout))
        optimizer = pm.optimizer.DistributedOptimizer(inner, layout) if call == "step" else inner

        def trace(*_):
            lines.append(None)
            return trace

        for step in range(4):
            sum(each.sum() for each in weights[: count if step == 0 else count // 2]).backward()
            lines.clear()
            gc.disable()  # or it may run finalizers inside the call
            sys.settrace(trace)
            try:
                optimizer.step() if call == "step" else pm.sync_gradients(weights, layout)
                call != "step" or optimizer.clear_grad()
            finally:
                sys.settrace(None)
                gc.enable()
            if call != "step":
                pm.optimizer.SGD(0.1, weights).step()
                optimizer.clear_grad()
        return len(lines)

    assert lines_run(400) == lines_run(40)


@two
def test_large_slices_travel_by_sends_and_broadcasts(monkeypatch):
    monkeypatch.setattr(collectives, "_LARGE_ON_GLOO", 16)
    for dtype in ("float16", "bfloat16", "float64"):
        job = Job(pm.Layout(sharding=2), dtype)
        job.backward(1)
        job.step()
        assert job.moved() == [1] * 4

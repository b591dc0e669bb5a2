"""A resumed run is the very run: its random numbers, its loss scale, its rate and its masters."""

import random

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.optimizer import lr

import paddle_moe as pm
from support.models import ids, own_slice, state_bits, tiny_gpt2
from support.ranks import on_every_rank
from support.runs import casting
from support.tensors import backward, parameter, values
from support.zero import ONES, distributed


def seed_all(seed):
    for function in (paddle.seed, np.random.seed, random.seed):
        function(seed)


def draws():
    return paddle.rand([1]).item(), np.random.rand(), random.random()


@pytest.mark.ranks(4)
@pytest.mark.fake_gpu
@pytest.mark.filterwarnings("ignore:.*step skipped")
def test_float16_with_dropout_and_a_scaler_resumes_bit_for_bit(shared_path):
    def job(seed):
        layout = pm.Layout(ep=2, sharding=4)
        model = tiny_gpt2(seed, experts=4, resid_pdrop=0.2, attn_pdrop=0.2).to(dtype="float16")
        optimizer = distributed(pm.shard_model(model, layout).parameters(), layout, "AdamW", 0.01)
        paddle.seed(seed + layout.rank)
        with casting("O2", "float16"):
            scaler = paddle.amp.GradScaler(
                True, 2.0**17, incr_every_n_steps=3, decr_every_n_nan_or_inf=1
            )

        def step(number):
            batch = own_slice(ids(number), layout)
            with casting("O2", "float16"):
                result = model.forward_backward(
                    [{"input_ids": batch, "labels": batch}], optimizer=optimizer, scaler=scaler
                )
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            return result.loss.item(), scaler.state_dict()["scale"].item()

        return model, optimizer, scaler, step

    model, optimizer, scaler, step = job(0)
    assert list(map(step, range(4)))[-1][1] < 2**17
    pm.save_checkpoint(shared_path, model, optimizer, scaler=scaler, wait=False)
    expected = list(map(step, range(4, 8))), state_bits(model.state_dict())
    model, optimizer, scaler, step = job(9)
    pm.load_checkpoint(shared_path, model, optimizer, scaler=scaler)
    assert (list(map(step, range(4, 8))), state_bits(model.state_dict())) == expected


def tiny_job():
    model = paddle.nn.ParameterList([parameter(weight=[1.0])])
    return model, pm.optimizer.SGD(0.1, model.parameters())


def test_all_generators_go_on_and_a_load_of_weights_leaves_them(tmp_path):
    def with_fleets():
        with tracker.rng_state("local"):
            return paddle.rand([1]).item(), *draws()[1:]

    (tracker := get_rng_state_tracker()).add("local", 5)
    try:
        pm.save_checkpoint(tmp_path, *(job := tiny_job()))
        expected = draws(), with_fleets()
        pm.load_checkpoint(tmp_path, job[0])
        assert not set(draws()) & set(expected[0])
        pm.load_checkpoint(tmp_path, *job)
        assert (draws(), with_fleets()) == expected
    finally:
        tracker.reset()


def classes(layout):
    """For each generator, the lowest rank that draws as each does."""
    return [[each.index(e) for e in each] for each in zip(*on_every_rank(draws()), strict=True)]


@pytest.mark.ranks(4)
def test_ranks_draw_alike_and_apart_on_another_layout_as_they_did(shared_path):
    def save(layout):
        seed_all(3)
        paddle.seed(layout.dp_rank)
        np.random.seed(layout.rank)
        pm.save_checkpoint(shared_path, *tiny_job(), layout)

    save(pm.Layout(tp=2))
    found = []
    for degrees in ({}, {"tp": 4}):
        seed_all(pm.Layout().rank % 2)
        pm.load_checkpoint(shared_path, *tiny_job(), layout := pm.Layout(**degrees))
        found.append(classes(layout))
    apart, alike = [0, 1, 2, 3], [0] * 4
    assert found == [[apart, apart, alike], [alike, apart, alike]]

    save(pm.Layout(tp=4))  # which says nothing of dp
    seed_all(0)
    paddle.seed((layout := pm.Layout(tp=2)).dp_rank)
    pm.load_checkpoint(shared_path, *tiny_job(), layout)
    assert classes(layout) == [[0, 0, 2, 2], [0, 1, 0, 1], alike]


SCHEDULERS = {
    "StepDecay": lambda base: lr.StepDecay(base, 1, 0.5),
    "CosineAnnealingDecay": lambda base: lr.CosineAnnealingDecay(base, 20),
    "LinearLR": lambda base: lr.LinearLR(base, 9),
    "MultiplicativeDecay": lambda base: lr.MultiplicativeDecay(base, lambda _: 0.9),
    "CosineAnnealingWarmRestarts": lambda base: lr.CosineAnnealingWarmRestarts(
        base, 2 + (base < 1), 2
    ),
    "OneCycleLR": lambda base: lr.OneCycleLR(base, 20),
    "in a warm-up": lambda base: lr.LinearWarmup(lr.CosineAnnealingDecay(base, 20), 6, 0, base),
    "after one": lambda base: lr.LinearWarmup(lr.LinearLR(base, 9), 2, 0, base),
    "another function": lambda base: lr.LambdaDecay(1.0, lambda step: base / (1 + step)),
    "ReduceOnPlateau": lambda base: lr.ReduceOnPlateau(base, patience=0),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.filterwarnings("ignore:The run will not go on")
def test_a_scheduler_resumes_at_its_step_with_the_arguments_that_it_has_now(tmp_path, make):
    def rates(scheduler, count):
        given = [1.0] * isinstance(scheduler, lr.ReduceOnPlateau)
        return [(scheduler(), scheduler.step(*given))[0] for _ in range(count)]

    rates(saved := make(64.0), 4)
    pm.save_checkpoint(tmp_path, tiny_job()[0], scheduler=saved)
    pm.load_checkpoint(tmp_path, tiny_job()[0], scheduler=(resumed := make(0.64)))
    assert rates(resumed, 5) == pytest.approx(rates(make(0.64), 9)[4:], rel=1e-12)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_masters_load_into_a_float32_model(tmp_path, with_optimizer):
    def job(dtype):
        model = paddle.nn.ParameterList([parameter(None, dtype, weight=[1.0, 1.0]) for _ in "ab"])
        return model, pm.optimizer.AdamW(1e-3, parameters=model.parameters(), weight_decay=0.0)

    half, optimizer = job("bfloat16")
    half[0]._copy_gradient_from(half[0].detach().clone())
    optimizer.step()
    pm.save_checkpoint(tmp_path, half, optimizer)
    wide = job("float32")
    pm.load_checkpoint(tmp_path, *wide[: 1 + with_optimizer])
    assert values(half[0]).tolist() == values(wide[0][1]).tolist() == [1, 1]
    assert values(wide[0][0]) == pytest.approx([0.999, 0.999], abs=1e-7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen_when", ["saved", "loaded"], ids=["a thaw", "a freeze"])
def test_a_zero_state_dict_from_between_a_freeze_and_the_next_step(frozen_when):
    def job(is_frozen):
        with paddle.utils.unique_name.guard():
            weights = [parameter(weight=0 * ONES) for _ in range(3)]
        weights[0].stop_gradient = is_frozen
        return weights, distributed(weights, pm.Layout(sharding=2), "Adam", 0.1)

    def step(weights, optimizer, size):
        for each in (each for each in weights if not each.stop_gradient):
            backward(each, size * np.linspace(1, 2, ONES.size))
        optimizer.step()
        optimizer.clear_grad()

    step(*(first := job(frozen_when == "saved")), 1)
    first[0][0].stop_gradient = frozen_when != "saved"
    second = job(frozen_when != "saved")
    second[1].set_state_dict(first[1].state_dict())
    for ours, theirs in zip(second[0], first[0], strict=True):
        ours.set_value(theirs)
    for weights, optimizer in (first, second):
        step(weights, optimizer, -3)
        weights[0].stop_gradient = False
        step(weights, optimizer, 2)
    assert [each.tolist() for each in second[0]] == [each.tolist() for each in first[0]]

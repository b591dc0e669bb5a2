"""DistributedOptimizer's masters, moments and settings, when users save or change them."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from support import saved_state
from support.models import assert_close
from support.ranks import mine
from support.tensors import backward, bits, parameter, set_gradient, tensor, values
from support.zero import ONES, Job, distributed

two = pytest.mark.ranks(2)


@two
def test_a_weight_that_is_set_by_hand_stays(make):
    job = make()
    job.model[0].set_value(tensor(-8 * ONES, job.dtype))
    tensor(-4 * ONES, job.dtype)._share_underline_tensor_to(job.model[3])
    job.backward(1)
    job.step()
    assert job.moved() == [9, 1, 1, 5]


@two
def test_masters_keep_what_half_weights_cannot(layout):
    job = Job(layout(), "bfloat16", grad_dtype="float32")
    for size in [1, *[2**-10] * 8]:
        job.backward(size)
        job.step()
    assert job.moved() == [1 + 2**-7] * 4


@two
def test_a_change_of_parameters_moves_the_state(layout, timing):
    def run(wrap):
        weights = [parameter(weight=ONES[: 100 * n + 50]) for n in range(4)]
        inner = pm.optimizer.Adam(0.1, parameters=[{"params": weights[:3]}], amsgrad=True)
        optimizer, random = inner, np.random.default_rng(0)
        for step in range(8):
            if step == 1:
                optimizer = wrap(inner)
            weights[1].stop_gradient = step in (3, 4)
            if step == 6:
                inner._add_param_group({"params": weights[3:], "weight_decay": None})
            for each in weights[: 3 + (step > 5)]:
                gradient = random.normal(size=each.shape)
                each.stop_gradient or backward(each, gradient)
            optimizer.step()
            optimizer.clear_grad()
        return list(map(bits, weights))

    assert run(lambda inner: pm.optimizer.DistributedOptimizer(inner, layout())) == run(lambda x: x)


@two
@pytest.mark.parametrize("source", ["its own", "a plain optimizer's", "one set before wrapping"])
def test_state_dict(layout, source, tmp_path):
    def make(wrapped, state=None):
        weights = [parameter(None, "bfloat16", weight=ONES, name=f"w_{n}") for n in range(3)]
        rate = paddle.optimizer.lr.StepDecay(0.1, 1)
        inner = pm.optimizer.AdamW(rate, parameters=weights, multi_precision=True)
        if state is not None:
            inner.set_state_dict(state)
        return weights, pm.optimizer.DistributedOptimizer(inner, layout()) if wrapped else inner

    def step(weights, optimizer, size):
        for each in weights:
            set_gradient(each, size * np.arange(400), "bfloat16")
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
        return list(map(bits, weights))

    with paddle.utils.unique_name.guard():
        first = make(source == "its own")
        step(*first, 1)
    paddle.save(first[1].state_dict(), str(tmp_path / "state"))
    state = paddle.load(str(tmp_path / "state"))
    with paddle.utils.unique_name.guard():
        second = make(True, state if "before" in source else None)
        if "before" not in source:
            second[1].set_state_dict(state)
        for ours, theirs in zip(second[0], first[0], strict=True):
            ours.set_value(theirs)
        assert second[1].get_lr() == first[1].get_lr()
        assert step(*second, -3) == step(*first, -3)


@two
def test_another_ranks_state_dict_is_refused():
    layout = pm.Layout(sharding=2)
    optimizer = distributed([parameter(ONES, name="w")], layout, "Adam")
    optimizer.step()
    own = optimizer.state_dict()
    assert own["slices"] == {"w": mine([0, 256], [256, 400])}
    assert sum(each.size for name, each in own.items() if "moment" in name) == mine(512, 288)
    paddle.distributed.all_gather_object(both := [], {k: own[k] for k in ("slices", "sliced")})
    with pytest.raises(ValueError, match="partitions of another rank"):
        optimizer.set_state_dict(own | mine(*reversed(both)))
    with pytest.raises(ValueError, match=r"moment1 of 'w' has the shape \[3\]"):
        optimizer.set_state_dict({"w_moment1_0": paddle.zeros([3])})


@two
def test_a_state_dict_that_is_not_whole_is_refused():
    weight = parameter(ONES)
    adam = pm.optimizer.Adam(parameters=[weight])
    optimizer = pm.optimizer.DistributedOptimizer(adam, pm.Layout(sharding=2))
    optimizer.step()
    whole = optimizer.state_dict()
    for state, message in [
        ({}, "has no beta1_pow_acc"),
        ({"optimizer": whole}, "Unexpected: optimizer"),
        ({key: each for key, each in whole.items() if "moment2" not in key}, "has no moment2"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.set_state_dict(state)
    assert optimizer.state_dict().keys() == whole.keys()


@two
def test_a_weight_that_is_set_by_hand_outlasts_a_checkpoint(shared_path):
    job, model = Job(pm.Layout(sharding=2), "bfloat16"), paddle.nn.ParameterList()
    job.model[0].set_value(tensor(5 * ONES, job.dtype))
    pm.save_checkpoint(shared_path, job.model, job.optimizer, job.layout)
    for index in range(4):
        model.append(parameter(ONES, job.dtype, is_expert=index == 1))
    optimizer = pm.optimizer.SGD(1.0, model.parameters(), multi_precision=True)
    pm.load_checkpoint(shared_path, model, optimizer, pm.Layout())
    optimizer.step()
    assert (values(model[0]) == 4).all()


@two
def test_settings_of_groups_can_be_changed_and_are_refused_together():
    weight = parameter(None, "bfloat16", weight=[1])
    adamw = pm.optimizer.AdamW(0.5, parameters=[{"params": [weight]}], weight_decay=0.0)
    optimizer = pm.optimizer.DistributedOptimizer(adamw, pm.Layout(), grad_dtype="float32")

    def step(decay):
        optimizer._param_groups[0]["weight_decay"] = decay
        paddle.autograd.backward(weight.clone(), tensor([0], "bfloat16"))
        optimizer.step()

    for decay in (0.0, 0.0, 1.0):
        step(decay)
    with pytest.raises(TypeError, match="weight_decay must be a number"):
        step(mine(1.0, None))
    assert values(weight) == 0.5


@two
@pytest.mark.parametrize("steps_before", [0, 1])
def test_slices_from_when_the_experts_biases_were_in_their_group(steps_before):
    def make(exempt):
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            model = pm.MoELayer(8, 32, num_experts=4)
            groups = pm.create_param_groups(model, 0.0, exempt_norms_and_biases=exempt)
            inner = pm.optimizer.AdamW(0.01, parameters=groups)
        return model, pm.optimizer.DistributedOptimizer(inner, layout)

    def step(model, optimizer, seed):
        paddle.seed(seed)
        model(paddle.randn([16, 8])).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return list(map(bits, model.parameters()))

    layout = pm.Layout(sharding=2)
    first, second, third = make(False), make(True), make(True)
    step(*first, 1)
    steps_before and step(*second, 5)
    saved = first[1].state_dict()
    assert saved["slices"] != second[1].state_dict()["slices"]
    second[0].set_state_dict(first[0].state_dict())
    second[1].set_state_dict(saved)
    assert step(*second, 2) == step(*first, 2)

    shifted = {name: span for name, span in saved["slices"].items() if "experts" not in name}
    third[1].set_state_dict({"slices": shifted | {third[0].experts.w1.name: [0, 64]}})
    with pytest.raises(ValueError, match="partitions of the state of .* do not add up"):
        step(*third, 2)


@two
@pytest.mark.parametrize("kind", saved_state.KINDS)
def test_the_state_dicts_of_an_earlier_release(kind):
    job = saved_state.Job(kind)
    for name, state in paddle.load(job.file).items():
        job.parts[name].set_state_dict(state)
    assert_close(job.train(range(3, 6)), saved_state.Job(kind).train(range(6)), 1e-6)

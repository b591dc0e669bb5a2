"""DistributedOptimizer in all that users do around a step."""

import copy
import gc
import sys
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_moe as pm
from paddle_moe.parallel import collectives
from support.models import randomise
from support.ranks import counting_collectives, init_fleet, mine
from support.tensors import backward, bits, parameter, set_gradient, tensor, values
from support.zero import distributed

two = pytest.mark.ranks(2)
Clip = pm.ClipGradByGlobalNorm
ONES = np.ones(400)


@pytest.fixture(params=[{}, {"sharding": 2}, {"ep": 2, "sharding": 2}], ids=str)
def layout(request):
    return lambda: pm.Layout(**request.param)


class Job:
    """Zeros under SGD at rate 1, so that each ends as minus its summed mean gradients."""

    def __init__(self, layout, dtype="float32", wrap=None, **options):
        self.layout = layout
        own = [parameter(None, dtype, weight=0 * ONES, is_expert=n == 1) for n in range(4)]
        self.model = nn.ParameterList(own)
        if wrap:
            wrap(self.model)
        self.optimizer = distributed(own, layout, multi_precision=True, **options)
        self.dtype = dtype
        for _ in range(2):  # after which buckets may start early
            self.backward(0)
            self.step()

    def backward(self, size, which=range(4)):
        """A gradient whose mean over the ranks is `size`, and for an expert on ep 2, half of it."""
        size = size if self.layout.ep > 1 else size * mine(0.5, 1.5)
        own = [self.model[n] for n in which]
        paddle.autograd.backward(
            [p.clone() for p in own], [tensor(size * ONES, self.dtype) for _ in own]
        )

    def step(self):
        self.optimizer.step()
        self.optimizer.clear_grad()

    def moved(self):
        [found] = {tuple(-values(each)[at] for each in self.model) for at in range(ONES.size)}
        return [found[0], found[1] * self.layout.ep, *found[2:]]


@pytest.fixture(
    params=[{}, {"dtype": "bfloat16", "grad_dtype": "float32"}], ids=["grad", "main_grad"]
)
def make(request, layout, timing):
    return lambda **options: Job(layout(), **request.param | options)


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
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.optimizer.step()
    if job.optimizer._reducer.overlaps and job.layout.sharding > 1:
        assert "set by hand after overlap" in str(caught[0].message)
    for each in job.model:
        set_gradient(each, ONES)
    job.optimizer.step()
    assert job.moved() == [5, 2, 2, 2]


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
        layers = [nn.Linear(32, 32), pm.MoELayer(32, 8, 2), nn.Linear(32, 32), nn.Linear(32, 32)]
        model = randomise(nn.LayerList(layers))
        pm.shard_model(model[1], layout)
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
    assert "all_reduce" not in plain_calls
    assert (calls[0] == calls[-1] == "all_reduce") == (timing == "overlapping")


@two
def test_nothing_starts_inside_no_sync(make):
    job = make()
    with counting_collectives() as calls, job.optimizer.no_sync():
        job.backward(1)
    job.step()
    assert not calls and job.moved() == [1] * 4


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
    with pytest.raises(ValueError, match="slices of another rank"):
        optimizer.set_state_dict(own | {"slices": {"w": mine([256, 400], [0, 256])}})
    with pytest.raises(ValueError, match=r"moment1 of 'w' has the shape \[3\]"):
        optimizer.set_state_dict({"w_moment1_0": paddle.zeros([3])})


@two
@pytest.mark.parametrize("fault", ["lr_ratio", "label_func", "a gradient", "a parameter"])
@pytest.mark.filterwarnings("ignore:.*set by hand after overlap")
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
        ValueError, match="Not now|must be a dense tensor of its 400|should hold copies"
    ):
        optimizer.step()
    assert all(each.tolist() == [0] * 400 for each in weights)
    if fault == "a gradient":
        set_gradient(weights[0], mine(1, 3) * ONES)
    is_faulty = weights[1].stop_gradient = False
    optimizer.step()
    assert clip.last_norm == pytest.approx(2 * 1200**0.5)


@two
@pytest.mark.filterwarnings("ignore:.*step skipped")
@pytest.mark.parametrize("overflows", ["a gradient", "a weight of another optimizer's"])
def test_grad_scaler(make, overflows):
    job = make()
    # Paddle turns it off on the CPU.
    scaler = paddle.amp.GradScaler(init_loss_scaling=8)
    found = {
        f"_temp_found_inf_{name}": paddle.to_tensor([False]) for name in ("fp32", "value_false")
    }
    vars(scaler).update(found, _enable=True, _use_dynamic_loss_scaling=False, _scale=tensor([8]))
    states = paddle.amp.grad_scaler
    scaler._optimizer_states = states.defaultdict(states._refresh_optimizer_state)
    for is_bad, moved in [(mine(False, True), 0), (False, 1)]:
        job.backward(np.inf if is_bad and overflows == "a gradient" else 8)
        scaler.unscale_(job.optimizer)
        if is_bad and overflows != "a gradient":
            scaler._found_inf = paddle.to_tensor([True])
        scaler.step(job.optimizer)
        job.optimizer.clear_grad()
        assert bool(scaler._cache_found_inf) == (moved == 0) and job.moved() == [moved] * 4


@two
def test_with_sync_gradients_as_well(layout, timing):
    weight = parameter(weight=0 * ONES, is_expert=True)
    made = layout()
    optimizer = distributed([weight], made)
    for _ in range(3):
        backward(weight, ONES)
        pm.sync_gradients([weight], made)
        optimizer.step()
        optimizer.clear_grad()
    assert set(weight.tolist()) == {-3 / made.ep}


@two
@pytest.mark.parametrize("sharding", [1, 2])
def test_inside_data_parallel(sharding, timing):
    model = paddle.DataParallel(nn.Linear(1, 400, nn.initializer.Constant(0)))
    optimizer = distributed(model.parameters(), pm.Layout(sharding=sharding))
    for _ in range(3):
        model(tensor([[mine(1, 3)]])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert set(values(model.parameters()[0]).ravel()) == {-6}


@two
def test_with_paddles_main_grad_hooks(layout, timing):
    job = Job(layout(), wrap=MixPrecisionLayer)
    with job.optimizer.no_sync():
        job.backward(1)
    job.backward(2)
    job.step()
    assert job.moved() == [3] * 4


@pytest.mark.ranks(2, "fleet")
def test_under_fleet_it_steps_alone_and_refuses_to_be_wrapped():
    init_fleet(dp_degree=2)
    assert Job(pm.Layout(sharding=2), clip=Clip(1)).moved() == [0] * 4
    layout = init_fleet(sharding_degree=2)
    job = Job(layout, clip=Clip(np.inf))
    job.backward(1)
    job.step()
    assert job.moved() == [1] * 4
    with pytest.raises(
        (TypeError, ValueError), match="_apply_optimize|fleet.distributed_optimizer"
    ):
        fleet.distributed_optimizer(job.optimizer).step()


@two
def test_what_is_refused_when_it_is_made():
    layout, weight = pm.Layout(sharding=2), parameter(ONES)
    for clip, message in [
        (Clip(1, layout=pm.Layout()), "The clip goes by Layout"),
        (Clip(1, moe_group=layout.world), "The clip goes by a moe_group"),
    ]:
        with pytest.raises(ValueError, match=message):
            distributed([weight], layout, clip=clip)
    with pytest.raises(TypeError, match="ClipGradByGlobalNorm would see only this rank's part"):
        distributed([weight], layout, clip=nn.ClipGradByGlobalNorm(1))
    with pytest.raises(TypeError, match="must be a paddle_moe.optimizer.AdamW, Adam or SGD"):
        pm.optimizer.DistributedOptimizer(paddle.optimizer.SGD(1.0, [weight]), layout)
    with pytest.raises(ValueError, match="grad_dtype is 'int8'"):
        distributed([weight], layout, grad_dtype=mine(None, "int8"))
    with pytest.raises(ValueError, match="other dtypes, marks or main_grad"):
        distributed([parameter(ONES, mine("float32", "float16"))], layout)


def test_the_optimizer_inside_is_not_to_be_stepped_until_the_wrapper_is_gone():
    model = nn.ParameterList([parameter(None, "bfloat16", weight=[0])])
    optimizer = distributed(model.parameters(), pm.Layout(), grad_dtype="float32")
    inner, twin = optimizer._inner_opt, copy.deepcopy(model)
    model[0].clone().backward()
    twin.clear_gradients()
    with pytest.raises(RuntimeError, match="inside a DistributedOptimizer"):
        inner.step()
    optimizer.set_lr(2.0)
    optimizer.step()
    del optimizer
    gc.collect()
    model[0].clone().backward()
    inner.step()
    assert values(model[0]) == -4 and not hasattr(model[0], "main_grad")


def test_odd_parameters_in_one_process():
    def run(wrap):
        model = nn.LayerList([nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2).to(dtype="float64")])
        randomise(model).scalar = paddle.create_parameter([], "float32", is_bias=True)
        optimizer = wrap(pm.optimizer.SGD(0.1, [*model.parameters(), model.scalar]))
        for _ in range(3):
            rows = model[0](paddle.to_tensor([0, 0, 2])) + model.scalar
            model[1](rows.astype("float64")).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return np.concatenate([values(each).ravel() for each in model.parameters()])

    wrapped = run(lambda inner: pm.optimizer.DistributedOptimizer(inner, pm.Layout()))
    np.testing.assert_allclose(wrapped, run(lambda inner: inner), atol=1e-6)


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
            sys.settrace(trace)
            try:
                optimizer.step() if call == "step" else pm.sync_gradients(weights, layout)
                call != "step" or optimizer.clear_grad()
            finally:
                sys.settrace(None)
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


@two
@pytest.mark.parametrize("fault", ["seed", "order"])
def test_copies_that_start_apart_are_warned_of(fault):
    weights = [parameter([1], weight=[value]) for value in (1, 2)]
    given = mine(weights, weights[::-1] if fault == "order" else [parameter([1]), weights[1]])
    with pytest.warns(UserWarning, match="different values.* one seed.* same order"):
        distributed(given, pm.Layout()).step()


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

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Accumulating with")
        for decay in (0.0, 0.0, 1.0):
            step(decay)
    with pytest.raises(TypeError, match="weight_decay must be a number"):
        step(mine(1.0, None))
    assert values(weight) == 0.5


@two
def test_an_earlier_optimizer_that_only_one_rank_has_collected(timing):
    def stepped_once():
        model = pm.shard_model(randomise(pm.MoELayer(4, 8, num_experts=2)), layout)
        optimizer = distributed(model.parameters(), layout)
        model(paddle.ones([3, 4])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return model, optimizer

    layout = pm.Layout(ep=2)
    kept = mine(None, stepped_once())
    gc.collect()
    assert pm.check_replicas(stepped_once()[0], layout) == []
    del kept

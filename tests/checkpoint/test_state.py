"""All that a run keeps is saved, or is refused by name."""

import inspect
import math

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr

import paddle_moe as pm
from support.models import randomise, state_bits
from support.ranks import mine
from support.tensors import bits, set_gradient, tensor, values
from support.training import job, train


def classes_in(*modules, kind):
    found = (each for module in modules for each in vars(module).values())
    return {
        c.__name__: c for c in found if inspect.isclass(c) and issubclass(c, kind) and c is not kind
    }


SCHEDULERS = classes_in(lr, kind=lr.LRScheduler)
OPTIMIZERS = classes_in(
    paddle.optimizer, paddle.incubate, paddle.incubate.optimizer, kind=paddle.optimizer.Optimizer
)
# By the name of an argument, so that a new class of Paddle's is walked too.
ARGUMENTS = {
    **{"learning_rate": 0.1, "gamma": 0.9, "step_size": 2, "milestones": [3, 9], "T_max": 11},
    **{"boundaries": [3, 9], "values": [0.3, 0.2, 0.1], "decay_steps": 5, "cycle": True},
    **{"d_model": 8, "warmup_steps": 9, "start_lr": 0.0, "end_lr": 0.01, "total_steps": 30},
    **{"lr_lambda": lambda epoch: 0.9 + 0.001 * epoch, "T_0": 3, "T_mult": 2, "patience": 1},
    **{"max_learning_rate": 0.5, "base_learning_rate": 0.1, "step_size_up": 3, "cooldown": 1},
}


def scheduler_of(name, **changes):
    names = inspect.signature(SCHEDULERS[name]).parameters
    return SCHEDULERS[name](**{n: ARGUMENTS[n] for n in names if n in ARGUMENTS} | changes)


def rates(scheduler, steps):
    found = []
    for step in steps:
        found.append(scheduler())
        takes_loss = isinstance(scheduler, lr.ReduceOnPlateau)
        scheduler.step(*[tensor(1 + math.sin(step))] * takes_loss)
    return found


@pytest.mark.parametrize("at", [0, 7, 13])
@pytest.mark.parametrize("warms_up", [False, True], ids=["alone", "after a warm-up"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_bit_for_bit(tmp_path, name, warms_up, at):
    def make():
        inner = scheduler_of(name)
        can_be_inside = warms_up and name != "ReduceOnPlateau"
        return lr.LinearWarmup(inner, 2, 0.0, 0.1) if can_be_inside else inner

    first, second = make(), make()
    rates(first, range(at))
    rates(second, range(3))
    pm.save_checkpoint(tmp_path, nn.Linear(1, 1), scheduler=first)
    pm.load_checkpoint(tmp_path, nn.Linear(1, 1), scheduler=second)
    assert rates(second, range(at, 25)) == rates(first, range(at, 25))


def network(seed=0):
    return randomise(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), seed)


def weights_after(model, optimizer, steps):
    for step in steps:
        (model(tensor(np.random.default_rng(step).normal(size=(5, 3)))) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return state_bits(model.state_dict())


def assert_resumes(tmp_path, make, at=3, used=0):
    first, second = network(), network(seed=1)
    saved, loaded = make(first.parameters()), make(second.parameters())
    weights_after(first, saved, range(at))
    weights_after(second, loaded, range(used))
    pm.save_checkpoint(tmp_path, first, saved)
    pm.load_checkpoint(tmp_path, second, loaded)
    assert weights_after(second, loaded, range(at, 9)) == weights_after(first, saved, range(at, 9))
    return (first, saved), (second, loaded)


STATIC_ONLY = {"DistributedFusedLamb", "RecomputeOptimizer"}  # Paddle refuses to make them here
SPECIAL = {
    "LarsMomentumOptimizer": lambda p: OPTIMIZERS["LarsMomentumOptimizer"](
        0.1, 0.9, parameter_list=p
    ),
    "ASGD": lambda p: paddle.optimizer.ASGD(0.1, 2, p),
    "LookAhead": lambda p: paddle.incubate.LookAhead(paddle.optimizer.Adam(0.1, parameters=p), k=2),
    "Adam, multi-tensor": lambda p: paddle.optimizer.Adam(0.1, parameters=p, use_multi_tensor=True),
    "Momentum, multi-tensor": lambda p: paddle.optimizer.Momentum(
        0.1, 0.9, p, use_multi_tensor=True
    ),
    "RMSProp, centred": lambda p: paddle.optimizer.RMSProp(
        0.1, momentum=0.5, centered=True, parameters=p
    ),
    "our Adam": lambda p: pm.optimizer.Adam(0.1, parameters=p),
    "our AdamW, in groups": lambda p: pm.optimizer.AdamW(
        0.1, parameters=[{"params": p[:1]}, {"params": p[1:], "beta1": 0.5}]
    ),
    "our SGD": lambda p: pm.optimizer.SGD(0.1, p),
}


@pytest.mark.parametrize(("at", "used"), [(3, 0), (3, 2), (0, 1)])
@pytest.mark.parametrize(
    "name", sorted({*OPTIMIZERS, *SPECIAL} - STATIC_ONLY - {"LBFGS", "ModelAverage"})
)
def test_every_optimizer_resumes_bit_for_bit(tmp_path, name, at, used):
    if name == "ASGD" and name not in OPTIMIZERS:
        pytest.skip("this Paddle has no ASGD")
    make = SPECIAL.get(name) or (lambda p: OPTIMIZERS[name](learning_rate=0.1, parameters=p))
    assert_resumes(tmp_path, make, at, used)


def test_lbfgs_is_refused_before_anything_is_written(tmp_path):
    model = network()
    for kind in {paddle.optimizer.LBFGS, OPTIMIZERS["LBFGS"]}:
        with pytest.raises(TypeError, match="state of LBFGS"):
            pm.save_checkpoint(tmp_path, model, kind(parameters=model.parameters()))
    assert not list(tmp_path.iterdir())


class Averaged:
    """A wrapper of the user's, around two of Paddle's optimizers."""

    def __init__(self, parameters):
        self.inner = paddle.optimizer.Adam(0.1, parameters=parameters)
        self.average = paddle.incubate.ModelAverage(0.5, parameters, 2, 4)

    def step(self):
        self.inner.step()
        self.average.step()

    def clear_grad(self):
        self.inner.clear_grad()


class Declaring(Averaged):
    """It also halves the rate in every third step."""

    count = 0

    def step(self):
        self.count += 1
        self.inner.set_lr(0.1 if self.count % 3 else 0.05)
        super().step()

    def state_dict(self):
        return {"count": self.count, "inner": self.inner.state_dict()}

    def set_state_dict(self, state):
        self.count = state["count"]
        self.inner.set_state_dict(state["inner"])


def test_a_wrapper_that_declares_its_state_resumes_with_all_that_it_wraps(tmp_path):
    averages = []
    for model, optimizer in assert_resumes(tmp_path, Declaring, at=4):
        with optimizer.average.apply():
            averages.append(state_bits(model.state_dict()))
    assert averages[0] == averages[1]


def test_a_wrapper_that_declares_nothing_is_refused(tmp_path):
    model = network()
    with pytest.raises(TypeError, match="Averaged wraps an optimizer, and does not say"):
        pm.save_checkpoint(tmp_path, model, Averaged(model.parameters()))


def test_state_that_nothing_takes_is_warned_of(tmp_path):
    model = network()
    optimizer = SPECIAL["LookAhead"](model.parameters())
    weights_after(model, optimizer, range(3))
    pm.save_checkpoint(tmp_path, model, optimizer)
    with pytest.warns(UserWarning, match="nothing here takes the state of LookAhead"):
        pm.load_checkpoint(tmp_path, model, optimizer.inner_optimizer)


@pytest.mark.parametrize("optimizers", [pm.optimizer, paddle.optimizer], ids=["fused", "stock"])
def test_state_that_was_set_but_not_yet_used_is_saved(tmp_path, optimizers):
    def make():
        with paddle.utils.unique_name.guard():  # Paddle's state goes by the names that it gives
            model = network()
        return model, optimizers.Adam(0.1, parameters=model.parameters())

    first, second, third = make(), make(), make()
    weights_after(*first, range(3))
    second[0].set_state_dict(first[0].state_dict())
    second[1].set_state_dict({name: each.clone() for name, each in first[1].state_dict().items()})
    pm.save_checkpoint(tmp_path, *second)
    pm.load_checkpoint(tmp_path, *third)
    assert weights_after(*third, range(3, 6)) == weights_after(*first, range(3, 6))


def test_masters_stay_float32(tmp_path):
    def make():
        layer = paddle.nn.Linear(1, 1, bias_attr=False).to(dtype="bfloat16")
        layer.weight.set_value(tensor([[1]], "bfloat16"))
        return layer, pm.optimizer.SGD(0.001, layer.parameters(), multi_precision=True)

    layer, optimizer = make()
    set_gradient(layer.weight, [[-1]], "bfloat16")
    optimizer.step()
    pm.save_checkpoint(tmp_path, layer, optimizer)
    layer, optimizer = make()
    pm.load_checkpoint(tmp_path, layer, optimizer)
    assert bits(optimizer.state_dict()["master_weights"][layer.weight.name]) == bits(
        tensor([1.001])
    )
    with pytest.raises(ValueError, match="multi_precision=True"):
        pm.load_checkpoint(
            tmp_path, layer, pm.optimizer.SGD(0.1, layer.parameters(), multi_precision=False)
        )


def test_going_back_to_before_the_first_step_forgets_the_moments(tmp_path):
    layout = pm.Layout()
    model, optimizer = job(layout)
    pm.save_checkpoint(tmp_path, model, optimizer)
    expected = state_bits(train(model, optimizer, layout, range(2)))
    pm.load_checkpoint(tmp_path, model, optimizer)
    assert state_bits(train(model, optimizer, layout, range(2))) == expected


def test_masters_of_an_optimizer_that_is_left_out_do_not_bring_old_weights_back(tmp_path):
    saved, model = (nn.Linear(1, 1, bias_attr=False).to(dtype="bfloat16") for _ in range(2))
    saved.weight.set_value(tensor([[8]], "bfloat16"))
    optimizer = pm.optimizer.SGD(1.0, model.parameters(), multi_precision=True)
    set_gradient(model.weight, [[1]], "bfloat16")
    optimizer.step()
    pm.save_checkpoint(tmp_path, saved)
    pm.load_checkpoint(tmp_path, model)
    optimizer.step()
    assert values(model.weight) == 7


def test_a_second_load_leaves_the_first_optimizers_state_alone(tmp_path):
    model = network()
    optimizers = [SPECIAL["LookAhead"](model[at].parameters()) for at in (0, 2)]
    for each in optimizers:
        weights_after(model, each, range(3))
    before = [state_bits(each.state_dict()) for each in optimizers]
    for index, each in enumerate(optimizers):
        pm.save_checkpoint(tmp_path / str(index), model, each)
    for index, each in enumerate(optimizers):
        pm.load_checkpoint(tmp_path / str(index), model, each)
    assert [state_bits(each.state_dict()) for each in optimizers] == before


def test_the_count_of_skipped_steps_resumes(tmp_path):
    def make():
        model, clip = network(), pm.ClipGradByGlobalNorm(1.0)
        groups = [{"params": [each]} for each in model.parameters()]
        return model, pm.optimizer.SGD(0.1, groups, grad_clip=clip), clip

    model, optimizer, _ = make()
    set_gradient(model[2].bias, [math.nan])
    with pytest.warns(RuntimeWarning, match="step skipped"):
        optimizer.step()
    pm.save_checkpoint(tmp_path, model, optimizer)
    model, optimizer, clip = make()
    pm.load_checkpoint(tmp_path, model, optimizer)
    assert clip.skipped_steps == 1


class Counting(nn.Layer):
    def __init__(self, state=None):
        super().__init__()
        self.register_buffer("seen", paddle.zeros([2], "int64"))
        self.state = state

    def state_dict(self, *arguments, **options):
        return super().state_dict(*arguments, **options) | {"own": self.state}

    def set_state_dict(self, state):
        self.state = state["own"]


def test_a_layers_own_state_comes_back_with_its_types(tmp_path):
    state = {1: (2.0, math.inf), "$": [np.float32(0.1), 2**70, None], "text": "a\ud800 é"}
    saved, loaded = (nn.Sequential(Counting(each)) for each in (state | {"t": tensor([3])}, None))
    saved[0].seen += 5
    pm.save_checkpoint(tmp_path, saved)
    pm.load_checkpoint(tmp_path, loaded)
    assert loaded[0].state.pop("t").tolist() == [3] and loaded[0].seen.tolist() == [5, 5]
    assert repr(loaded[0].state) == repr(state)


def test_state_that_cannot_be_saved_or_put_back_is_refused_by_name(tmp_path):
    class Forgetful(nn.Layer):
        def state_dict(self):
            return {"count": 1}

    with pytest.raises(TypeError, match=r"state of model.0\['own'\] is a set"):
        pm.save_checkpoint(tmp_path, nn.Sequential(Counting({1})))
    with pytest.raises(TypeError, match="model, a Forgetful, holds state that nothing could put"):
        pm.save_checkpoint(tmp_path, Forgetful())
    with pytest.raises(ValueError, match="steps '.*', which is not in the model's state_dict"):
        pm.save_checkpoint(tmp_path, network(), pm.optimizer.SGD(0.1, network().parameters()))
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
def test_state_that_differs_between_ranks_resumes_on_their_layout_only(shared_path):
    pm.save_checkpoint(shared_path, Counting(mine("a", "b")))
    model = Counting()
    pm.load_checkpoint(shared_path, model)
    assert model.state == mine("a", "b")
    with pytest.raises(ValueError, match="state of model differs between the ranks that saved"):
        pm.load_checkpoint(shared_path, model, layout=pm.Layout(tp=2))


def test_a_scheduler_and_a_clip_of_the_users_resume(tmp_path):
    class Halving(lr.LRScheduler):
        def __init__(self):
            self.factor = 1.0
            super().__init__(0.1)

        def get_lr(self):
            self.factor /= 2
            return self.factor

        def state_keys(self):
            self.keys = ["last_epoch", "last_lr", "factor"]

    class Shrinking(nn.ClipGradByValue):
        def _dygraph_clip(self, pairs):
            self.max /= 2
            return super()._dygraph_clip(pairs)

        def state_dict(self):
            return {"max": self.max}

        def set_state_dict(self, state):
            self.max = state["max"]

    class Stepping(paddle.optimizer.SGD):
        def step(self):
            super().step()
            self._learning_rate.step()

    assert_resumes(tmp_path, lambda p: Stepping(Halving(), p, grad_clip=Shrinking(0.1)))


def test_a_save_changes_nothing_in_the_run(tmp_path):
    layout = pm.Layout()
    model, optimizer = job(layout)
    for step in range(3):
        pm.save_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, layout, [step])
    assert state_bits(model.state_dict()) == state_bits(train(*job(layout), layout, range(3)))


def test_nested_state_may_use_the_names_of_weights(tmp_path):
    saved, loaded = Counting({"seen": tensor([2]), "a": {}}), Counting({"old": {"x": 1}})
    pm.save_checkpoint(tmp_path, saved)
    pm.load_checkpoint(tmp_path, loaded)
    assert loaded.state.pop("seen").tolist() == [2] and loaded.state == {"a": {}}


def test_a_setter_that_fails_undoes_those_before_it(tmp_path):
    class Failing(Counting):
        def set_state_dict(self, state):
            self.touched = True
            raise KeyError("best")

    pm.save_checkpoint(tmp_path, nn.Sequential(Counting(1), Counting(2)))
    model = nn.Sequential(Counting(3), Failing(4))
    with (
        pytest.warns(UserWarning, match="class of model.1"),
        pytest.raises(ValueError, match="model.1 does not take its state.*KeyError"),
    ):
        pm.load_checkpoint(tmp_path, model)
    assert [each.state for each in model] == [3, 4] and not hasattr(model[1], "touched")


def test_schedulers_inside_the_users_and_beside_the_optimizers(tmp_path):
    class Floor(lr.LRScheduler):
        def __init__(self):
            self.inner = lr.ExponentialDecay(0.1, 0.5)
            super().__init__()

        def get_lr(self):
            self.progress = self.last_epoch / 100
            self.inner.step()
            return max(self.inner(), 1e-9)

    model, (first, second) = network(), (Floor(), Floor())
    rates(first, range(5))
    optimizers = [pm.optimizer.SGD(each, model.parameters()) for each in (first, second)]
    pm.save_checkpoint(tmp_path, model, optimizers[0], scheduler=Floor())
    with pytest.warns(UserWarning, match="nothing here takes the state of given scheduler"):
        pm.load_checkpoint(tmp_path, model, optimizers[1])
    assert rates(second, range(3)) == rates(first, range(3))


def test_accumulators_that_are_made_at_their_first_use(tmp_path):
    class Late(paddle.optimizer.Optimizer):
        def _append_optimize_op(self, block, param_and_grad):
            weight, gradient = param_and_grad
            weight.detach().subtract_(0.1 * self._add_accumulator("sum", weight).add_(gradient))

    assert_resumes(tmp_path, lambda parameters: Late(0.1, parameters))


def test_numbers_that_a_wrapper_does_not_declare_are_refused(tmp_path):
    class Wrapper:
        def __init__(self, inner):
            self._inner_opt, self.count = inner, 0

    model = network()
    with pytest.raises(TypeError, match="would lack Wrapper.count"):
        pm.save_checkpoint(tmp_path, model, Wrapper(pm.optimizer.SGD(0.1, model.parameters())))


def test_what_only_looks_like_state_is_not_refused(tmp_path):
    class Detaching(nn.Linear):
        def state_dict(self):
            return {"w": self.weight.detach()}

    model = nn.Sequential(Detaching(1, 1))
    optimizer = pm.optimizer.SGD(0.1, model.parameters())
    optimizer.trainer = object.__new__(Averaged)
    pm.save_checkpoint(tmp_path, model, optimizer, extras={"step": 1})
    assert pm.load_checkpoint(tmp_path, model, optimizer) == {"step": 1}


def test_moments_of_weights_that_are_no_longer_stepped_are_warned_of(tmp_path):
    model = network()
    optimizer = pm.optimizer.Adam(0.1, parameters=model.parameters())
    weights_after(model, optimizer, [0])
    pm.save_checkpoint(tmp_path, model, optimizer)
    with pytest.warns(UserWarning, match="nothing here takes the optimizer's state for 0.weight"):
        pm.load_checkpoint(tmp_path, model, pm.optimizer.Adam(parameters=model[2].parameters()))

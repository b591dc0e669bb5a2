"""The fused optimizers against Paddle's."""

import copy
import inspect

import numpy as np
import paddle
import pytest
from paddle.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

import paddle_moe as pm
from support.tensors import bits, parameter, set_gradient, sparse_parameter, tensor, values

KINDS = ["SGD", "Adam", "AdamW"]
SHAPES = [(5, 7), (), (33,)]


class Cubic(WeightDecayRegularizer):
    def __call__(self, param, grad, block):
        return 0.1 * param**3


def weights(dtype="float32"):
    random = np.random.default_rng(0)
    return [
        parameter(None, dtype, weight=random.normal(size=s), name=f"w{i}")
        for i, s in enumerate(SHAPES)
    ]


def run(optimizer, parameters, steps, dtype="float32"):
    with paddle.utils.unique_name.guard():  # the names of the state are the keys of state_dict
        for step in steps:
            random = np.random.default_rng(step)
            for index, each in enumerate(parameters):
                gradient = random.normal(size=each.shape) * (1 + step % 3)
                each.clear_gradient(set_to_zero=False)
                if (step + index) % 7 != 6:
                    set_gradient(each, gradient, dtype)
            optimizer.step()
            if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
                optimizer._learning_rate.step()
    return parameters


def assert_same(ours, theirs, tolerance=1e-5):
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(values(got), values(want), rtol=tolerance, atol=tolerance)


def with_attributes(parameters):
    parameters[0].regularizer, parameters[1].need_clip = L1Decay(0.02), False
    parameters[2].optimize_attr["learning_rate"] = 0.3
    return parameters


def in_groups(parameters):
    own = {"learning_rate": 0.5, "weight_decay": 0.2, "beta1": 0.7, "beta2": 0.9, "epsilon": 1e-3}
    return [{"params": parameters[:1]}, {"params": parameters[1:], **own}]


OPTIONS = {
    "plain": lambda p: {},
    "scheduler": lambda p: {"learning_rate": paddle.optimizer.lr.CosineAnnealingDecay(0.02, 200)},
    "decay": lambda p: {"weight_decay": 0.1},
    "attributes": lambda p: {"parameters": with_attributes(p), "weight_decay": 0.1},
    "groups": lambda p: {"parameters": in_groups(p), "weight_decay": 0.01},
    "another clip": lambda p: {
        "parameters": in_groups(p),
        "grad_clip": paddle.nn.ClipGradByNorm(1.0),
    },
    "name": lambda p: {"name": "mine"},
    "L1 (SGD Adam)": lambda p: {"weight_decay": L1Decay(0.05)},
    "own regularizer (SGD Adam)": lambda p: {"weight_decay": Cubic()},
    "betas (Adam AdamW)": lambda p: {
        "beta1": 0.5,
        "beta2": 0.8,
        "epsilon": 0.01,
        "lazy_mode": True,
    },
    "amsgrad (Adam AdamW)": lambda p: {"amsgrad": True, "beta2": 0.9},
    "tensor betas (Adam)": lambda p: {"beta1": tensor([0.8]), "beta2": tensor([0.99])},
    "decay function (AdamW)": lambda p: {"weight_decay": 0.3, "apply_decay_param_fun": "w0".__eq__},
}
CASES = [
    (k, o) for k in KINDS for o in OPTIONS if "(" not in o or k in o[o.index("(") + 1 : -1].split()
]


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize(("kind", "option"), CASES)
def test_it_follows_paddle_for_hundreds_of_steps(kind, option, clipped):
    if "amsgrad" in option and "amsgrad" not in inspect.signature(paddle.optimizer.Adam).parameters:
        pytest.skip("this Paddle has no amsgrad")

    def trained(optimizers):
        parameters = weights()
        options = {"learning_rate": 0.01, "parameters": parameters, **OPTIONS[option](parameters)}
        if clipped and "grad_clip" not in options:
            options["grad_clip"] = clip = pm.ClipGradByGlobalNorm(2.0)
        optimizer = getattr(optimizers, kind)(**options)
        if clipped and optimizers is paddle.optimizer and option == "groups":
            clip.attach(optimizer)
        return run(optimizer, parameters, range(200))

    assert_same(trained(pm.optimizer), trained(paddle.optimizer))


@pytest.mark.parametrize("kind", KINDS)
def test_same_class_and_arguments(kind):
    ours, theirs = getattr(pm.optimizer, kind), getattr(paddle.optimizer, kind)
    assert issubclass(ours, theirs)
    expected = [
        *inspect.signature(theirs).parameters,
        *["compact_state"] * ours.takes_compact_state,
    ]
    assert list(inspect.signature(ours).parameters) == expected
    with pytest.raises(TypeError, match="momentum"):
        ours(parameters=weights(), momentum=0.9)


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
@pytest.mark.parametrize("order", [(pm, paddle), (paddle, pm), (pm, pm)], ids=["out", "in", "own"])
@pytest.mark.parametrize("stepped_before_loading", [False, True])
def test_state_dict_goes_both_ways(tmp_path, kind, order, stepped_before_loading):
    def make(package, parameters):
        schedule = paddle.optimizer.lr.StepDecay(0.05, 4)
        return getattr(package.optimizer, kind)(schedule, parameters=parameters)

    expected = weights()
    run(make(paddle, expected), expected, range(20))
    early, late = weights(), weights()
    first, second = make(order[0], early), make(order[1], late)
    run(first, early, range(10))
    paddle.save(first.state_dict(), str(tmp_path / "state"))
    run(second, late, range(2 * stepped_before_loading))
    second.set_state_dict(paddle.load(str(tmp_path / "state")))
    for source, target in zip(early, late, strict=True):
        target.set_value(source)
    assert_same(run(second, late, range(10, 20)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_master_weight_survives_saving(tmp_path, kind):
    def stepped(gradient, state=None):
        weight = parameter([gradient], "bfloat16", weight=[1.0], name="w")
        optimizer = getattr(pm.optimizer, kind)(
            0.001, parameters=[weight], multi_precision=True, weight_decay=0.0
        )
        if state:
            optimizer.set_state_dict(state)
            optimizer.set_lr(0.0)
        with paddle.utils.unique_name.guard():
            optimizer.step()
        return optimizer.state_dict()

    paddle.save(stepped(-1.0), str(tmp_path / "state"))
    master = stepped(0.0, paddle.load(str(tmp_path / "state")))["master_weights"]["w"]
    assert (master.dtype, master.item()) == (paddle.float32, pytest.approx(1.001, rel=1e-7))


def test_adamw_gives_the_same_for_a_sparse_gradient_as_for_a_dense_one():
    sparse, dense = sparse_parameter([0, 0, 1], [1, 2, 4]), parameter([[3], [4], [0]])
    for each in (sparse, dense):
        each.set_value(np.ones((3, 1), "float32"))
    pm.optimizer.AdamW(0.1, epsilon=1.0, parameters=[sparse, dense], weight_decay=0.5).step()
    assert values(sparse).ravel() == pytest.approx([0.875, 0.87, 0.95])
    assert_same([sparse], [dense], 1e-6)


def test_lazy_adamw_is_decay_and_then_paddles_lazy_adam():
    ours, theirs = (sparse_parameter([0, 0, 1], [1, 2, 4]) for _ in range(2))
    ours.set_value(np.full((3, 1), 1, "float32"))
    theirs.set_value(np.full((3, 1), 0.95, "float32"))
    pm.optimizer.AdamW(0.1, parameters=[ours], weight_decay=0.5, lazy_mode=True).step()
    paddle.optimizer.Adam(0.1, parameters=[theirs], lazy_mode=True).step()
    assert_same([ours], [theirs], 1e-6)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_sparse_gradients_take_paddles_path(kind):
    def trained(optimizers, clip):
        parameters = [sparse_parameter([0, 0, 1], [1, 2, 4]), parameter([12.0])]
        options = {} if kind == "SGD" else {"lazy_mode": True, "epsilon": 0.1}
        getattr(optimizers, kind)(0.1, parameters=parameters, grad_clip=clip(1.0), **options).step()
        return parameters

    expected = trained(paddle.optimizer, paddle.nn.ClipGradByGlobalNorm)
    assert_same(trained(pm.optimizer, pm.ClipGradByGlobalNorm), expected, 1e-6)


def test_sparse_gradients_with_weight_decay_are_refused_before_any_update():
    parameters = [parameter([1.0]), sparse_parameter([0], [1])]
    with pytest.raises(RuntimeError, match="sparse gradient.* weight_decay"):
        pm.optimizer.Adam(parameters=parameters, weight_decay=0.1).step()
    assert values(parameters[0]) == 0


def test_strided_weights_and_gradients():
    storage = tensor([[1, 9], [2, 9]])
    strided, plain = parameter(weight=[0, 0]), parameter(weight=[0, 0])
    storage[:, 0]._share_underline_tensor_to(strided)
    strided.main_grad, plain.main_grad = tensor([1, 1]), tensor([[3, 9], [4, 9]])[:, 0]
    pm.optimizer.SGD(1.0, [strided, plain]).step()
    assert (values(storage).tolist(), values(plain).tolist()) == ([[0, 9], [1, 9]], [-3, -4])


def test_a_weight_that_is_used_transposed_keeps_its_gradient():
    weight = parameter(weight=np.zeros((2, 2)))
    optimizer = pm.optimizer.SGD(1.0, [weight], grad_clip=pm.ClipGradByGlobalNorm(2.5))
    for _ in range(2):
        (weight.t() * tensor([[0, 3], [4, 0]])).sum().backward()
        optimizer.step()
        assert weight.grad.tolist() == [[0, 4], [3, 0]]
        optimizer.clear_grad()
    assert weight.tolist() == [[0, -4], [-3, 0]]


def test_minimize():
    weight = parameter(weight=[0, 0])
    loss = (weight * tensor([3, 4])).sum()
    loss.backward()
    pm.optimizer.SGD(1.0, [weight], grad_clip=pm.ClipGradByGlobalNorm(1)).minimize(loss)
    assert values(weight) == pytest.approx([-0.6, -0.8])


def test_groups_need_no_attach_and_gradients_are_not_written():
    parameters = [parameter([3]), parameter([4])]
    groups = [{"params": [each]} for each in parameters]
    pm.optimizer.SGD(1.0, groups, grad_clip=pm.ClipGradByGlobalNorm(1)).step()
    assert [values(each)[0] for each in parameters] == pytest.approx([-0.6, -0.8])
    assert [each.grad.item() for each in parameters] == [3, 4]


def test_changes_between_steps_are_seen():
    weight = parameter([1.0])
    optimizer = pm.optimizer.SGD(1.0, [weight])

    def change():
        before = values(weight)[0]
        optimizer.step()
        return before - values(weight)[0]

    assert change() == 1
    optimizer.set_lr(2.0)
    assert change() == 2
    weight.optimize_attr["learning_rate"] = 0.25
    assert change() == 0.5
    weight.stop_gradient = True
    assert change() == 0
    weight.stop_gradient = False
    tensor([10.0])._share_underline_tensor_to(weight)
    optimizer.regularization = L2Decay(0.1)
    assert change() == 1


def test_state_that_moves_is_followed():
    weight = parameter([1.0])
    optimizer = pm.optimizer.Adam(parameters=[weight], beta1=0.5)
    moments = optimizer._accumulators["moment1"]
    for _ in range(2):
        optimizer.step()
    tensor([3.0])._share_buffer_to(moments[weight.name])
    optimizer.step()
    assert moments[weight.name].item() == 2
    moments[weight.name] = tensor([5.0])
    optimizer.step()
    assert moments[weight.name].item() == 3


def test_a_weight_listed_twice_is_stepped_once():
    weight = parameter([1.0])
    pm.optimizer.SGD(1.0, [weight, weight]).step()
    assert values(weight) == -1


def test_a_refused_step_changes_nothing():
    good, twin = parameter([1.0], name="good"), parameter([1.0], name="twin")
    for gradient, error, message in [
        (tensor([1, 2]), ValueError, "gradient of parameter 'twin' has 2 elements, where 1"),
        (tensor([1], "float64"), TypeError, "gradient of parameter 'twin' has dtype float64"),
    ]:
        twin.main_grad = gradient
        with pytest.raises(error, match=message):
            pm.optimizer.AdamW(parameters=[good, twin]).step()
    twin.main_grad = None
    good._share_buffer_to(twin)
    with pytest.raises(ValueError, match="'good' shares memory with parameter 'twin'"):
        pm.optimizer.AdamW(parameters=[good, twin]).step()
    assert values(good) == 0


def test_a_deep_copy_steps_its_own_parameters():
    weight = parameter([1.0])
    twin = copy.deepcopy(pm.optimizer.SGD(1.0, [weight], grad_clip=pm.ClipGradByGlobalNorm(2)))
    set_gradient(twin._parameter_list[0], [4.0])
    twin.step()
    assert (bits(weight), twin._parameter_list[0].item()) == (bytes(4), -2)

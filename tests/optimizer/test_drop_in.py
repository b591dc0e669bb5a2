"""Every argument and public method of Paddle's three optimizers, against ours."""

import copy
import inspect
import re

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.regularizer import L1Decay

import paddle_moe as pm
from support.programs import static_program
from support.ranks import mine
from support.tensors import PADDLE, backward, bits, needs_paddle_3, parameter, tensor, values

KINDS = ["SGD", "Adam", "AdamW"]
each_kind = pytest.mark.parametrize("kind", KINDS)
START = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("float32")


def number(value):
    return paddle.full([1], value, "float32")


# Each argument's values. They are made late, since a static program needs tensors of its own.
ARGUMENTS = {
    "learning_rate": [lambda: 0.3, lambda: paddle.optimizer.lr.StepDecay(0.3, 1, 0.5), lambda: 1],
    "parameters": [lambda: iter, lambda: tuple, lambda: lambda p: p[0], lambda: lambda p: None],
    "beta1": [lambda: 0.5, lambda: 0, lambda: number(0.5), lambda: 1.0],
    "beta2": [lambda: 0.6, lambda: number(0.6), lambda: -0.1],
    "epsilon": [lambda: 0.3, lambda: number(0.3), lambda: -1.0],
    "weight_decay": [
        lambda: 0.2,
        lambda: 1,
        lambda: L1Decay(0.2),
        lambda: paddle.full([], 0.2),
        lambda: None,
    ],
    "grad_clip": [
        lambda: paddle.nn.ClipGradByGlobalNorm(0.1),
        lambda: paddle.nn.ClipGradByNorm(0.1),
        lambda: paddle.nn.ClipGradByValue(0.1),
        lambda: 1.0,
    ],
    "apply_decay_param_fun": [lambda: "w0".__eq__],
    "lr_ratio": [lambda: None],  # which Paddle refuses on the CPU, so it has a test of its own
    "name": [lambda: "mine"],
    **{
        flag: [lambda: True]
        for flag in (
            *("lazy_mode", "multi_precision", "use_multi_tensor"),
            "amsgrad",
        )
    },
    "use_lowprecision_moment": [lambda: False],  # which differs on purpose: see compact/
}


# The only errors that an argument's values may cause, as patterns for "Type: message".
# Any other is a fault of the test, even if Paddle's optimizer and ours both raise it.
EXPECTED_ERRORS = {
    "learning_rate": ["TypeError: learning rate should be float or LRScheduler"],
    "parameters": [
        "TypeError: `parameters` argument .* should be an iterable",
        "AttributeError: parameters argument .* should not be None",
    ],
    # Paddle 2.6 misspells the word.
    "beta1": ["ValueError: Inva(li|il)d value of beta1"],
    "beta2": ["ValueError: Inva(li|il)d value of beta2"],
    "epsilon": ["ValueError: Inva(li|il)d value of epsilon"],
    "weight_decay": [
        "TypeError: weight_decay should be",
        r"TypeError: '(int|Tensor|.*pir\.Value)' object is not callable",
        r"TypeError: float\(Tensor\) is not supported in static graph mode",
    ],
    "grad_clip": [
        "TypeError: 'grad_clip' should be an instance of",
        "NotImplementedError: $",  # ClipGradByValue in a static program
    ],
}


def two_weights():
    starts = map(paddle.nn.initializer.Assign, START)
    attributes = (paddle.ParamAttr(f"w{i}", start) for i, start in enumerate(starts))
    return [paddle.create_parameter([3, 3], "float32", attr=each) for each in attributes]


def loss_of(weights):
    return paddle.matmul(paddle.tanh(weights[0]), weights[1]).square().sum()


def make(package, kind, weights, **given):
    options = {"learning_rate": 0.1} | ({} if kind == "SGD" else {"epsilon": 0.1}) | given
    options["parameters"] = given.get("parameters", list)(weights)
    return getattr(package.optimizer, kind)(**options)


def step(optimizer, weights, count=1):
    for _ in range(count):
        loss_of(weights).backward()
        optimizer.step()
        optimizer.clear_grad()
    return [values(each) for each in weights]


def eagerly(package, kind, name, value):
    with paddle.utils.unique_name.guard():
        weights = two_weights()
        return step(make(package, kind, weights, **{name: value()}), weights, 3)


def in_program(package, kind, name, value):
    with paddle.utils.unique_name.guard(), static_program() as (main, startup):
        weights = two_weights()
        loss = loss_of(weights)
        make(package, kind, weights, **{name: value()}).minimize(loss)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        for _ in range(3):
            executor.run(main, {}, [loss])
        scope = paddle.static.global_scope()
        return [np.array(scope.find_var(each.name).get_tensor()) for each in weights]


@pytest.mark.parametrize("run", [eagerly, pytest.param(in_program, marks=needs_paddle_3)])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(k, n) for k in KINDS for n in inspect.signature(getattr(paddle.optimizer, k)).parameters],
)
def test_each_argument(run, kind, name):
    def expected_patterns(error):
        text = f"{type(error).__name__}: {error}"
        return [each for each in EXPECTED_ERRORS.get(name, []) if re.match(each, text)]

    compared = 0
    for value in ARGUMENTS[name]:
        try:
            expected = run(paddle, kind, name, value)
        except Exception as error:
            if not expected_patterns(error):
                raise
            with pytest.raises(type(error)) as ours:
                run(pm, kind, name, value)
            assert expected_patterns(ours.value) == expected_patterns(error)
        else:
            assert_alike(run(pm, kind, name, value), expected)
            compared += 1
    assert compared, "every value raised, so no weights were compared"


def test_an_lr_ratio_that_follows_a_schedule():
    weights = [paddle.create_parameter([1], "float64") for _ in range(2)]
    ratios = dict.fromkeys((each.name for each in weights), 1.0)
    optimizer = pm.optimizer.AdamW(
        0.1, parameters=weights, weight_decay=0.0, lr_ratio=lambda each: ratios[each.name]
    )
    for ratio in (1.0, 1.0, 0.25, 0.0, 2.0):
        ratios[weights[1].name], before = ratio, [each.item() for each in weights]
        sum(weights).backward()
        optimizer.step()
        optimizer.clear_grad()
        moves = [old - each.item() for old, each in zip(before, weights, strict=True)]
        assert moves == pytest.approx([0.1, 0.1 * ratio], rel=1e-5)


def test_a_weight_decay_that_is_switched_on_later():
    weight, decayed = paddle.create_parameter([1], "float64"), set()
    weight.set_value(paddle.ones([1], "float64"))
    optimizer = pm.optimizer.AdamW(
        0.1, parameters=[weight], weight_decay=1.0, apply_decay_param_fun=decayed.__contains__
    )
    for expected in (1, 0.9, 0.81):
        (0 * weight).backward()
        optimizer.step()
        decayed.add(weight.name)
        assert weight.item() == pytest.approx(expected)


@pytest.mark.parametrize("run", [eagerly, pytest.param(in_program, marks=needs_paddle_3)])
def test_lr_ratio(run):
    halved = run(pm, "AdamW", "lr_ratio", lambda: lambda _: 0.5)
    assert_alike(halved, run(paddle, "AdamW", "learning_rate", lambda: 0.05))


def by_apply_gradients(optimizer, weights):
    loss = loss_of(weights)
    loss.backward()
    optimizer.apply_gradients(optimizer.backward(loss))


def by_minimize(optimizer, weights):
    loss = loss_of(weights)
    loss.backward()
    return [each.name for each, _ in optimizer.minimize(loss, parameters=weights[:1])[1]]


def cleared(method, *arguments):
    def use(optimizer, weights):
        loss_of(weights).backward()
        getattr(optimizer, method)(*arguments)
        return [None if each.grad is None else each.grad.numpy() for each in weights]

    return use


def regularized(optimizer, weights):
    pairs = [(each, paddle.ones_like(each)) for each in weights]
    return [g.numpy() for _, g in optimizer.append_regularization_ops(pairs, L1Decay(0.5))]


def arrays(state):
    return {key: getattr(each, "local_tensor", each).numpy() for key, each in state.items()}


def sharded(optimizer, weights):
    from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict

    return arrays(optimizer.sharded_state_dict(build_sharded_state_dict(dict(enumerate(weights)))))


def reloaded(optimizer, weights):
    optimizer.set_state_dict({key: 2 * each for key, each in optimizer.state_dict().items()})


def with_fusion_storage(optimizer, weights):
    optimizer.use_fusion_storage()
    optimizer.set_merged_model_params({})
    step(optimizer, weights, 2)
    optimizer.need_refuse()
    optimizer.reset_need_refuse()
    step(optimizer, weights)
    metas = (optimizer.fused_states_accumulators_meta, optimizer.fused_states_master_weights_meta)
    return optimizer.fused_buffer_version, optimizer.fused_states_buffer is None, repr(metas)


FUSION = "use_fusion_storage set_merged_model_params need_refuse reset_need_refuse"
METHODS = {
    "step": step,
    "minimize": by_minimize,
    "backward apply_gradients": by_apply_gradients,
    "append_regularization_ops": regularized,
    "clear_grad": cleared("clear_grad", False),
    "clear_gradients": cleared("clear_gradients"),
    "zero_grad": cleared("zero_grad"),
    "get_lr set_lr": lambda optimizer, _: (optimizer.set_lr(0.3), optimizer.get_lr()),
    "set_lr_scheduler": lambda o, _: o.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.4, 1)),
    "get_opti_var_name_list": lambda optimizer, _: optimizer.get_opti_var_name_list(),
    "state_dict": lambda optimizer, _: arrays(optimizer.state_dict()),
    "set_state_dict": reloaded,
    "load_state_dict": lambda optimizer, _: optimizer.load_state_dict(optimizer.state_dict()),
    "sharded_state_dict": sharded,
    FUSION: with_fusion_storage,
}


def assert_alike(got, expected):
    if isinstance(expected, dict):
        got, expected = sorted(got.items()), sorted(expected.items())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-6)
    else:
        assert got == expected


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (kind, names)
        for kind in KINDS
        for names in METHODS
        if hasattr(getattr(paddle.optimizer, kind), names.split()[0].replace("gradients", "grad"))
    ],
)
def test_each_method(kind, names, monkeypatch):
    if names == FUSION and PADDLE < (3, 3):
        pytest.skip("this Paddle fuses state only in a GPU's memory")
    if names == FUSION:  # which asks for a GPU only to choose its padding
        monkeypatch.setattr("paddle.optimizer.fusion_utils.__current_device_type__", "gpu")

    def used(package):
        with paddle.utils.unique_name.guard():
            weights = two_weights()
            clip = (pm if package is pm else paddle.nn).ClipGradByGlobalNorm
            optimizer = make(package, kind, weights, grad_clip=clip(1.0))
            step(optimizer, weights)
            result = METHODS[names](optimizer, weights)
            optimizer.clear_grad()  # Paddle's clip has scaled them, and ours has not
            return result, step(optimizer, weights)

    assert_alike(used(pm), used(paddle))


@each_kind
def test_no_public_method_is_left_out(kind):
    public = inspect.getmembers(getattr(paddle.optimizer, kind), inspect.isroutine)
    assert {name for name, _ in public if name[0] != "_"} <= set(" ".join(METHODS).split())


@each_kind
def test_empty_groups(kind):
    def trained(package, arrange):
        with paddle.utils.unique_name.guard():
            weights = two_weights()
            return step(make(package, kind, weights, parameters=arrange, weight_decay=0.1), weights)

    expected = trained(paddle, lambda weights: [{"params": weights}])
    got = trained(pm, lambda weights: [{"params": []}, {"params": ()}, {"params": weights}])
    np.testing.assert_allclose(got, expected, 1e-5)
    for nothing in (lambda _: [], lambda _: [{"params": []}]):
        np.testing.assert_array_equal(trained(pm, nothing), START)


@pytest.mark.parametrize("clear", ["clear_grad", "clear_gradients"])
@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_main_grad_is_cleared(clear, set_to_zero, dtype):
    weight = parameter(None, dtype, weight=[0], main_grad=tensor([2], dtype))
    optimizer = pm.optimizer.SGD(1.0, [{"params": [weight]}], multi_precision=True)
    optimizer.step()
    getattr(optimizer, clear)(set_to_zero)
    optimizer.step()
    assert (values(weight)[0], weight.main_grad is None) == (-2, not set_to_zero)


def step_with(optimizer, weights, gradient):
    for each in weights:
        each.main_grad = tensor(np.full(each.shape, gradient))
    optimizer.step()
    return [bits(each) for each in weights]


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("moment", ["stepped", "loaded"])
def test_a_deep_copy_takes_the_same_next_steps(kind, dtype, moment):
    def made():
        options = {"multi_precision": True, "weight_decay": 0.5}
        if kind == "AdamW":
            ratios = {"w": 1.0, "w_1": 0.5}
            options |= {"apply_decay_param_fun": "w".__eq__, "lr_ratio": lambda p: ratios[p.name]}
        return make(pm, kind, weights, grad_clip=pm.ClipGradByGlobalNorm(9.0), **options)

    weights = [parameter(None, dtype, weight=[1, 2], name=name) for name in ("w", "w_1")]
    with paddle.utils.unique_name.guard():
        step_with(optimizer := made(), weights, 3.0)
    if moment == "loaded":
        state, optimizer = optimizer.state_dict(), made()
        optimizer.set_state_dict(state)
    with paddle.utils.unique_name.guard():
        twins = copy.deepcopy(copy.deepcopy((optimizer, weights)))
        for gradient in [-1.0] * 20:
            assert step_with(*twins, gradient) == step_with(optimizer, weights, gradient)
    assert len(twins[0].state_dict()) == len(optimizer.state_dict())


def test_the_state_of_a_deep_copy_loads_into_a_new_optimizer():
    weights = [parameter(None, "float16", weight=[1, 2])]
    step_with(optimizer := make(pm, "AdamW", weights, multi_precision=True), weights, 3.0)
    twin, copies = copy.deepcopy((optimizer, weights))
    fresh = make(pm, "AdamW", copies, multi_precision=True)
    fresh.set_state_dict(twin.state_dict())
    assert step_with(fresh, copies, -1.0) == step_with(optimizer, weights, -1.0)


def test_a_deep_copy_keeps_the_marks():
    weight = parameter([1.0], is_expert=True, is_stacked=True)
    twin, _ = copy.deepcopy((weight, pm.optimizer.SGD(1.0, [weight])))
    assert twin.is_expert and twin.is_stacked


def test_a_deep_copy_after_a_step_by_paddles_pass():
    weight = parameter([1.0], regularizer=lambda weight, *_: 0 * weight)
    optimizer = pm.optimizer.Adam(0.1, parameters=[weight])
    step_with(optimizer, [weight], 3.0)
    assert step_with(*copy.deepcopy((optimizer, [weight])), 1) == step_with(optimizer, [weight], 1)


@each_kind
@pytest.mark.parametrize("first", [0, 1], ids=["half first", "float32 first"])
@pytest.mark.parametrize("sharding", [None, pytest.param(2, marks=pytest.mark.ranks(2))])
def test_steps_outlast_a_cast(kind, first, sharding):
    """The gradients are constant, so Adam moves by the rate, which keeps every value exact."""
    model = paddle.nn.Layer()
    model.weight = parameter(weight=[8] * 128)
    options = {"multi_precision": True, "weight_decay": 0.0, "learning_rate": 1.0}
    options |= {} if kind == "SGD" else {"epsilon": 0.0, "beta1": 0.5, "beta2": 0.75}
    optimizer = inner = make(pm, kind, model.parameters(), **options)
    if sharding:
        optimizer = pm.optimizer.DistributedOptimizer(inner, pm.Layout(sharding=sharding))
    for count, dtype in enumerate(["float16", "float32", "float16", "float32"][first:], 1):
        model.to(dtype=dtype)
        if count % 2:
            optimizer.clear_grad(set_to_zero=count > 2)
        backward(model.weight.astype("float32"), [1] * 128)
        optimizer.step()
        if count % 2:  # so that gradients are cleared before one cast, and after the next
            optimizer.clear_grad(set_to_zero=count > 2)
        assert values(model.weight) == pytest.approx(8 - count)
        state = inner.state_dict()
        assert ("master_weights" in state) == (dtype == "float16")
        powers = [each.item() for name, each in state.items() if "beta1_pow" in name]
        assert powers == [0.5 ** (count + 1)] * (kind != "SGD")


@pytest.mark.parametrize(("before", "after"), [("float16", "float32"), ("float32", "float16")])
def test_a_checkpoint_between_a_cast_and_the_next_step(tmp_path, before, after):
    def made(dtype):
        model = paddle.nn.Layer()
        model.weight = parameter(None, dtype, weight=[1, 2])
        return model, make(pm, "AdamW", model.parameters(), multi_precision=True)

    (model, optimizer), (other, fresh) = made(before), made(after)
    step_with(optimizer, [model.weight], 3.0)
    model.to(dtype=after)
    pm.save_checkpoint(tmp_path / "run", model, optimizer)
    pm.load_checkpoint(tmp_path / "run", other, fresh)
    assert step_with(fresh, [other.weight], -1.0) == step_with(optimizer, [model.weight], -1.0)


@needs_paddle_3
@pytest.mark.ranks(2, "mesh")
@each_kind
@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("overflows", [True, False])
def test_a_partial_overflow_flag(kind, clipped, overflows):
    weight, clip = parameter([1.0], weight=[1.0]), pm.ClipGradByGlobalNorm(5.0)
    optimizer = make(pm, kind, [weight], grad_clip=clip if clipped else None)
    own, mesh = paddle.to_tensor([mine(False, overflows)]), dist.ProcessMesh([0, 1], ["dp"])
    flag = dist.auto_parallel.api.dtensor_from_local(own, mesh, [dist.Partial()])
    optimizer._set_auxiliary_var("found_inf", flag)
    optimizer.step()
    assert (weight.item() == 1) == overflows


@needs_paddle_3
@pytest.mark.ranks(2, "mesh")
def test_the_cast_of_a_dist_tensor_is_refused():
    mesh, model = dist.ProcessMesh([0, 1], ["mp"]), paddle.nn.Layer()
    model.weight = dist.shard_tensor(parameter(weight=[1, 2]), mesh, [dist.Shard(0)])
    optimizer = pm.optimizer.Adam(parameters=model.parameters(), multi_precision=True)
    backward(model.weight, [1, 1])
    optimizer.step()
    model.to(dtype="float16")
    with pytest.raises(NotImplementedError, match="has been cast"):
        optimizer.step()

"""Masters and float32 gradients, with no option given."""

import inspect

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_moe as pm
from support.ranks import mine
from support.tensors import bits, parameter, set_gradient, tensor, values

HALF_TYPES = ["bfloat16", "float16"]
KINDS = ["SGD", "Adam", "AdamW"]
Wrapper = pm.optimizer.DistributedOptimizer


def backward(weight, size):
    gradient = tensor(np.full(weight.shape, size), "float32").astype(weight.dtype)
    paddle.autograd.backward([weight.clone()], [gradient])


def layer_of(weight, dtype="bfloat16"):
    layer = nn.Layer()
    layer.weight = parameter(None, dtype, weight=weight, name="w")
    return layer


def train(layer, optimizer, gradients):
    for each in gradients:
        backward(layer.weight, each)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    return values(layer.weight)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_steps_below_a_weights_spacing_add_up(kind, dtype):
    def after_200_steps(**options):
        layer = layer_of([1], dtype)
        made = getattr(pm.optimizer, kind)
        optimizer = made(1e-4, parameters=[layer.weight], weight_decay=0.0, **options)
        return train(layer, optimizer, [1] * 200)

    assert after_200_steps() == values(tensor([0.98], dtype))
    assert after_200_steps(multi_precision=False) == 1
    assert inspect.signature(getattr(pm.optimizer, kind)).parameters["multi_precision"].default


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("sharding", [1, 2])
@pytest.mark.parametrize(
    ("grad_dtype", "expected"),
    [(None, -2), ("float32", -2), ("bfloat16", -1.25), (paddle.bfloat16, -1.25)],
    ids=["default", "float32", "bfloat16", "as a type"],
)
def test_micro_batches_add_up_in_float32(sharding, grad_dtype, expected):
    weight = parameter(None, "bfloat16", weight=np.zeros(200))
    inner = pm.optimizer.SGD(1.0, [weight])
    optimizer = Wrapper(inner, pm.Layout(sharding=sharding), grad_dtype=grad_dtype)
    for _ in range(512):
        backward(weight, mine(1, 3) / 512)
    assert (weight.grad is None) == hasattr(weight, "main_grad") == (expected == -2)
    optimizer.step()
    assert set(values(weight)) == {expected}


def test_a_grad_dtype_that_is_not_the_weights():
    inner = pm.optimizer.SGD(1.0, [parameter([0], "float16", name="w")])
    with pytest.raises(ValueError, match="grad_dtype is 'bfloat16', but parameter 'w' is float16"):
        Wrapper(inner, pm.Layout(), grad_dtype="bfloat16")
    with pytest.raises(ValueError, match="grad_dtype is 'float64'. Use one of"):
        Wrapper(inner, pm.Layout(), grad_dtype="float64")


@pytest.mark.fake_gpu
def test_gradients_follow_a_cast_either_way():
    layer = layer_of([0], "float32")
    optimizer = Wrapper(pm.optimizer.SGD(1.0, layer.parameters()), pm.Layout())
    for step, dtype in enumerate(["bfloat16", "float32", "float16"], 1):
        layer.to(dtype=dtype)
        for _ in range(512):
            backward(layer.weight, 1 / 512)
        optimizer.step()
        assert values(layer.weight) == -step
        assert (layer.weight.grad is None) == (dtype != "float32")
        optimizer.clear_grad()


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("wraps_first", [True, False])
@pytest.mark.parametrize("sharding", [None, 1, 2])
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_inside_data_parallel(wraps_first, sharding, find_unused_parameters):
    layer = nn.Linear(1, 200, nn.initializer.Constant(0)).to(dtype="bfloat16")

    def wrapped():
        return paddle.DataParallel(layer, find_unused_parameters=find_unused_parameters)

    model = wrapped() if wraps_first else None
    optimizer, count = pm.optimizer.SGD(1.0, layer.parameters()), 2
    if sharding:
        optimizer, count = Wrapper(optimizer, pm.Layout(sharding=sharding)), 512
    model = model or wrapped()
    for step in (1, 2):
        x = tensor([[mine(1, 3) / count]], "bfloat16")
        with model.no_sync():
            for _ in range(count - 1):
                model(x).sum().backward()
        model(x).sum().backward()
        assert not sharding or set(values(layer.bias.main_grad)) == {512}
        optimizer.step()
        optimizer.clear_grad()
        assert set(values(layer.weight).ravel()) == {-2 * step}


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_a_main_grad_that_data_parallel_has_left_is_refused_until_it_is_reduced(optimizers):
    layer = nn.Linear(1, 4, nn.initializer.Constant(0), bias_attr=False).to(dtype="bfloat16")
    model = paddle.DataParallel(mix_precision_utils.MixPrecisionLayer(layer, "bfloat16"))
    clip = pm.ClipGradByGlobalNorm(10)
    inner = optimizers.SGD(1.0, layer.parameters(), grad_clip=clip, multi_precision=True)
    optimizer = mix_precision_utils.MixPrecisionOptimizer(inner)
    model(tensor([[0]], "bfloat16")).sum().backward()
    optimizer.step()
    model(tensor([[mine(1, 3)]], "bfloat16")).sum().backward()
    with pytest.raises(RuntimeError, match="differs between ranks.* leaves out main_grad"):
        optimizer.step()
    pm.sync_gradients(layer.parameters(), pm.Layout())
    optimizer.step()
    assert clip.last_norm == 4 and set(values(layer.weight).ravel()) == {-2}


CLEARINGS = {
    "zero_grad": lambda layer: layer.zero_grad(),
    "zero_grad to zeros": lambda layer: layer.zero_grad(set_to_none=False),
    "clear_gradients": lambda layer: layer.clear_gradients(),
    "None": lambda layer: setattr(layer.weight, "grad", None),
}


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("sharding", [1, 2])
@pytest.mark.parametrize("clearing", CLEARINGS)
def test_the_models_ways_of_clearing_reach_main_grad(clearing, sharding):
    layer = layer_of(np.zeros(200))
    optimizer = Wrapper(pm.optimizer.SGD(1.0, layer.parameters()), pm.Layout(sharding=sharding))
    for step in (1, 2, 3, 4):
        backward(layer.weight, mine(1, 3))
        optimizer.step()
        CLEARINGS[clearing](layer)
        assert set(values(layer.weight)) == {-2 * step}


EDITS = {
    "clip_grad_value_": (lambda weight: nn.utils.clip_grad_value_([weight], 1), -1),
    "clip_grad_norm_": (lambda weight: nn.utils.clip_grad_norm_([weight], 1), -0.25),
    "a new one": (lambda weight: setattr(weight, "grad", tensor([5] * 16, "bfloat16")), -5),
}


@pytest.mark.fake_gpu
@pytest.mark.parametrize("name", EDITS)
def test_paddles_ways_of_editing_a_gradient_reach_main_grad(name):
    (edit, expected), layer = EDITS[name], layer_of(np.zeros(16))
    optimizer = Wrapper(pm.optimizer.SGD(1.0, layer.parameters()), pm.Layout())
    backward(layer.weight, 8)
    edit(layer.weight)
    optimizer.step()
    assert set(values(layer.weight)) == {expected}


SETTERS = {
    "set_value": lambda layer, new: layer.weight.set_value(new),
    "set_state_dict": lambda layer, new: layer.set_state_dict({"weight": new}),
    "in place": lambda layer, new: layer.weight.detach().copy_(new, True),
}


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.parametrize("way", ["step", "wrapped", "regularizer", "minimize"])
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_weight_leads(setter, way, dtype):
    layer = layer_of([1, 1], dtype)
    if way == "regularizer":  # one of the user's, which takes Paddle's pass
        layer.weight.regularizer = lambda weight, *_: paddle.zeros(weight.shape, weight.dtype)
    optimizer = pm.optimizer.SGD(1.0, layer.parameters())
    optimizer = Wrapper(optimizer, pm.Layout()) if way == "wrapped" else optimizer
    train(layer, optimizer, [2**-13])
    SETTERS[setter](layer, tensor([8, 1], dtype))
    backward(layer.weight, 0.25)
    optimizer.minimize(paddle.zeros([1])) if way == "minimize" else optimizer.step()
    assert values(layer.weight).tolist() == [7.75, 0.75]
    assert optimizer.state_dict()["master_weights"]["w"].tolist() == [7.75, 0.75 - 2**-13]


def job(kind="AdamW", wrap=False, **options):
    layer = layer_of([1, -2, 3])
    optimizer = getattr(pm.optimizer, kind)(0.01, parameters=layer.parameters(), **options)
    return layer, Wrapper(optimizer, pm.Layout()) if wrap else optimizer


def by_checkpoint(folder, source, target):
    pm.save_checkpoint(folder, *source)
    pm.load_checkpoint(folder, *target)


def by_file(folder, source, target, **options):
    paddle.save(source[1].state_dict(), str(folder / "state"))
    target[1].set_state_dict(paddle.load(str(folder / "state"), **options))
    target[0].set_state_dict(source[0].state_dict())


def by_arrays(folder, source, target):
    by_file(folder, source, target, return_numpy=True)


def by_load_state_dict(folder, source, target):
    target[0].set_state_dict(source[0].state_dict())
    target[1].load_state_dict(source[1].state_dict())


@pytest.mark.parametrize("move", [by_checkpoint, by_file, by_arrays, by_load_state_dict])
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("had_masters", [False, True])
def test_state_loads_with_masters_or_without(tmp_path, move, has_stepped, wrap, kind, had_masters):
    source, target = job(kind, multi_precision=had_masters), job(kind, wrap)
    train(*source, [1, -0.5, 2])
    train(*target, [0.1] * has_stepped)
    move(tmp_path, source, target)
    train(*target, [0.25])
    weight = values(source[0].weight)
    start = values(source[1].state_dict()["master_weights"]["w"]) if had_masters else weight

    reference = parameter(weight=weight)
    stock = getattr(paddle.optimizer, kind)(0.01, parameters=[reference])
    for gradient in (1, -0.5, 2, 0.25):
        reference.set_value(tensor(start))
        set_gradient(reference, [gradient] * 3)
        stock.step()
    master = target[1].state_dict()["master_weights"]["w"]
    assert values(master) == pytest.approx(values(reference), rel=1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("move", [by_checkpoint, by_load_state_dict])
def test_state_without_masters_loads_under_zero(shared_path, move):
    def made(sharding, **options):
        layer = layer_of(np.arange(200) / 64)
        inner = pm.optimizer.AdamW(0.1, parameters=layer.parameters(), **options)
        return layer, Wrapper(inner, pm.Layout(sharding=sharding))

    source, target = made(1, multi_precision=False), made(2)
    train(*source, [1, -0.5])
    move(shared_path, source, target)
    assert train(*target, [2]).tolist() == train(*source, [2]).tolist()
    assert target[1].state_dict()["master_weights"]["w"].shape[0] < 200


def test_half_type_moments_load_beside_masters():
    if "use_lowprecision_moment" not in inspect.signature(paddle.optimizer.AdamW).parameters:
        pytest.skip("this Paddle has no use_lowprecision_moment")
    source, target = job(multi_precision=False, use_lowprecision_moment=True), job()
    train(*source, [1, 2])
    by_load_state_dict(None, source, target)
    assert train(*target, [1]).tolist() == train(*source, [1]).tolist()


def test_two_optimizers_share_no_master():
    source, target = job(), job()
    train(*source, [1])
    by_load_state_dict(None, source, target)
    before = bits(source[1].state_dict()["master_weights"]["w"])
    train(*target, [1])
    assert bits(source[1].state_dict()["master_weights"]["w"]) == before

"""Paddle's auto_cast, amp.decorate and GradScaler around our layers and optimizers."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.utils import mix_precision_utils

import paddle_moe as pm
from support.decoders import FAMILIES, padded_batch, plain_batch, tiny_decoder
from support.models import randomise, tiny_gpt2
from support.ranks import mine
from support.runs import casting
from support.tensors import bits, parameter, tensor, values

on_fake_gpu = pytest.mark.fake_gpu
two = pytest.mark.ranks(2)
each_half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
Wrapper = pm.optimizer.DistributedOptimizer


def model_of(family):
    return tiny_gpt2(experts=4) if family == "gpt2" else tiny_decoder(family)


def decorated(model, dtype="bfloat16", **options):
    return paddle.amp.decorate(model, level="O2", dtype=dtype, **options)


def gradient_norm(model):
    return np.sqrt(sum(np.sum(values(each.grad) ** 2) for each in model.parameters()))


@on_fake_gpu
@each_half
@pytest.mark.parametrize("family", ["gpt2", *FAMILIES])
@pytest.mark.parametrize(("level", "use_promote"), [("O1", True), ("O2", True), ("O2", False)])
def test_types_and_gradients(family, dtype, level, use_promote):
    exact, model, half = model_of(family), model_of(family), getattr(paddle, dtype)
    model = decorated(model, dtype) if level == "O2" else model
    streams, scores = set(), set()
    for layer in model.sublayers():
        if type(layer).__name__.endswith(("Block", "Embedding")):
            layer.register_forward_post_hook(lambda *call: streams.add(call[2].dtype))
        elif isinstance(layer, pm.MoELayer):
            layer.router.register_forward_post_hook(lambda *call: scores.add(call[2].dtype))
    with casting(level, dtype, use_promote=use_promote):
        output = model(**padded_batch() | {"position_ids": None})
    assert streams == {half if level == "O2" else paddle.float32} and output.logits.dtype == half
    losses = [each for each in (output.loss, output.aux_loss) if each is not None]
    assert scores | {each.dtype for each in losses} == {paddle.float32}

    expected = exact(**padded_batch() | {"position_ids": None}).loss
    output.loss.backward(), expected.backward()
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-2)
    assert gradient_norm(model) == pytest.approx(gradient_norm(exact), rel=5e-2)


@on_fake_gpu
def test_float32_experts_are_cast_under_o1():
    layer = randomise(pm.MoELayer(8, 16, 4, gated=True, activation="silu", bias=False))
    x = tensor(np.random.default_rng(0).normal(size=(6, 8)))
    with casting("O1", "bfloat16"):
        cast = values(layer(x))
    assert cast.tolist() == values(tensor(cast, "bfloat16")).tolist()
    assert cast == pytest.approx(values(layer(x)), abs=2e-2)


@on_fake_gpu
@pytest.mark.parametrize("level", [None, "O1", "O2"])
def test_paddles_state_is_left_as_it_was(level):
    model = decorated(tiny_decoder("ernie4_5_moe"), master_grad=True)
    optimizer = Wrapper(pm.optimizer.AdamW(parameters=model.parameters()), pm.Layout())
    tracer = paddle.base.framework._dygraph_tracer()

    def state():
        own = tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list()
        return own, amp_global_state().amp_dtype

    with casting(level, "bfloat16", custom_black_list=["tanh"]):
        before = state()
        model(**padded_batch()).loss.backward()
        optimizer.step()
        model.update_balance()
        with pytest.raises(ValueError, match="The labels hold 99"):
            model(plain_batch()["input_ids"], labels=paddle.full([4, 9], 99, "int64"))
        assert state() == before


@on_fake_gpu
@pytest.mark.filterwarnings("ignore:It is not recommended")
def test_a_scaler_turns_itself_off_for_bfloat16():
    scaler, layer = paddle.amp.GradScaler(), pm.MoELayer(4, 8, 2)
    with casting("O1", "bfloat16"):
        loss = layer(paddle.ones([2, 4])).sum()
    assert scaler.scale(loss).item() == loss.item() and not scaler.is_enable()


@on_fake_gpu
@each_half
@pytest.mark.parametrize("level", [None, "O2"])
@pytest.mark.parametrize("family", ["gpt2", "qwen3", pytest.param("tp", marks=two)])
def test_an_embeddings_gradient_is_summed_in_float32(family, level, dtype):
    model = decorated(model_of("qwen3" if family == "tp" else family), dtype)
    layout = pm.Layout(tp=paddle.distributed.get_world_size())
    pm.shard_model(model, layout)
    embedding = model.transformer.wte if family == "gpt2" else model.embed_tokens
    random = np.random.default_rng(0)
    ids = random.zipf(1.5, (4, 4096)) % 31
    upstream = tensor(random.uniform(0.5, 1.5, (4, 4096, 16)), dtype)
    table = values(pm.gather_state_dict(embedding, layout)["weight"])
    with casting(level, dtype):
        rows = embedding(paddle.to_tensor(ids))
    assert rows.dtype == upstream.dtype and (values(rows) == table[ids]).all()
    rows.backward(upstream)
    expected = np.zeros_like(table)
    np.add.at(expected, ids, values(upstream))
    embedding.weight.set_value(embedding.weight.grad)
    found = values(pm.gather_state_dict(embedding, layout)["weight"])
    assert found == pytest.approx(
        expected, rel=1.01 * {"bfloat16": 2**-8, "float16": 2**-11}[dtype]
    )


@on_fake_gpu
@each_half
@pytest.mark.parametrize("cast", [decorated, lambda model, dtype: model.to(dtype=dtype)])
def test_ernies_routers_stay_float32(cast, dtype):
    model = tiny_decoder("ernie4_5_moe")
    layer = model.layers[1].mlp
    before = bits(layer.router.weight), bits(layer.correction_bias)
    cast(model, dtype)
    assert (bits(layer.router.weight), bits(layer.correction_bias)) == before
    assert layer.experts.w1.dtype == getattr(paddle, dtype)
    assert model.to(dtype="float64").layers[1].mlp.router.weight.dtype == paddle.float64


@on_fake_gpu
def test_ernie_loads_what_was_saved_with_its_routers_in_a_half_type(tmp_path):
    def job(halves_routers):
        model = decorated(tiny_decoder("ernie4_5_moe"))
        router = model.layers[1].mlp.router.weight
        if halves_routers:
            router.astype("bfloat16")._share_underline_tensor_to(router)
        return model, pm.optimizer.AdamW(0.01, parameters=model.parameters()), router

    (old, optimizer, half), (new, resumed, router) = job(True), job(False)
    old(**plain_batch()).loss.backward()
    optimizer.step()
    new.set_state_dict(old.state_dict())
    assert router.dtype == paddle.float32 and (values(router) == values(half)).all()
    pm.save_checkpoint(tmp_path, old, optimizer)
    pm.load_checkpoint(tmp_path, new, resumed)
    assert bits(router) == bits(optimizer.state_dict()["master_weights"][half.name])
    assert len(resumed.state_dict()) == len(optimizer.state_dict())


class Zeros(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = (parameter(weight=np.zeros(200)) for _ in range(2))

    def forward(self, size, both=True):
        return ((self.first + self.second if both else self.first) * size).sum()

    def moved(self):
        [size] = set(values(self.first)) | set(values(self.second))
        return -size


@two
@on_fake_gpu
@pytest.mark.parametrize("order", ["before", "after", "after, with the wrapper"])
@pytest.mark.parametrize("master_grad", [False, True])
@pytest.mark.parametrize("sharding", [1, 2])
@pytest.mark.parametrize("overlap", [False, True])
def test_decorate_and_the_wrapper(order, master_grad, sharding, overlap):
    model, options = Zeros(), {"level": "O2", "dtype": "bfloat16", "master_grad": master_grad}
    optimizer = pm.optimizer.SGD(1.0, model.parameters())
    if order == "before":
        model, optimizer = paddle.amp.decorate(model, optimizer, **options)
    optimizer = Wrapper(optimizer, pm.Layout(sharding=sharding), overlap=overlap)
    if order == "after":
        paddle.amp.decorate(model, **options)
    elif order != "before":
        model, optimizer = paddle.amp.decorate(model, optimizer, **options)
    for step, count in enumerate([512, 1, 1, 1], 1):
        for _ in range(count):
            with casting("O2", "bfloat16"):
                loss = model(mine(1, 3) / count)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert model.moved() == 2 * step and model.first.dtype == paddle.bfloat16
    assert "master_weights" in optimizer.state_dict()


@on_fake_gpu
def test_decorate_can_turn_the_wrappers_masters_off():
    model = Zeros()
    optimizer = Wrapper(pm.optimizer.SGD(1.0, model.parameters()), pm.Layout())
    paddle.amp.decorate(model, optimizer, "O2", "bfloat16", master_weight=False)
    model(1).backward()
    optimizer.step()
    assert model.moved() == 1 and optimizer.state_dict() == {}


@on_fake_gpu
def test_master_grad_beside_a_half_grad_dtype_is_refused():
    model = decorated(Zeros())
    inner = pm.optimizer.SGD(1.0, model.parameters())
    optimizer = Wrapper(inner, pm.Layout(), grad_dtype="bfloat16")
    model(1).backward()
    optimizer.step()
    decorated(model, master_grad=True)
    with pytest.raises(ValueError, match="master_grad=True.* Leave out grad_dtype"):
        optimizer.step()
    assert model.moved() == 1


@two
@on_fake_gpu
def test_master_grad_with_sync_gradients_and_a_weight_that_one_rank_did_not_use():
    model, layout = decorated(Zeros(), master_grad=True), pm.Layout()
    optimizer = pm.optimizer.SGD(1.0, model.parameters())
    for _ in range(257):
        with casting("O2", "bfloat16"):
            loss = model(1, both=mine(True, False))
        loss.backward()
    pm.sync_gradients(model, layout)
    assert (set(values(model.first.grad)), set(values(model.second.grad))) == ({257}, {128.5})
    optimizer.step()
    assert pm.check_replicas(model, layout) == []


@two
@on_fake_gpu
@pytest.mark.parametrize("sharding", [1, 2])
def test_a_step_and_a_checkpoint_inside_auto_cast(shared_path, sharding):
    def run(level):
        layout = pm.Layout(sharding=sharding)
        model = pm.shard_model(tiny_gpt2(experts=4), layout)
        clip = pm.ClipGradByGlobalNorm(0.1, adaptive=pm.adaptive.AdaGC(warmup_steps=1))
        inner = pm.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)
        optimizer = Wrapper(inner, layout)
        for _ in range(2):
            model(**plain_batch()).loss.backward()
            with casting(level, "bfloat16", use_promote=False):
                optimizer.step()
                pm.gradient_norms(model.named_parameters(), layout)
                optimizer.clear_grad()
                pm.save_checkpoint(shared_path, model, optimizer)
                pm.load_checkpoint(shared_path, model, optimizer)
                optimizer.set_state_dict(optimizer.state_dict())
                weights = pm.gather_state_dict(model, layout)
        return clip.last_norm, list(map(bits, weights.values()))

    assert run("O2") == run(None)


@on_fake_gpu
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_recompute_gives_the_same_gradients(level):
    def gradients(call):
        layer = randomise(pm.MoELayer(8, 16, 4, gated=True, activation="silu"))
        layer = decorated(layer) if level == "O2" else layer
        x = tensor(np.random.default_rng(0).normal(size=(6, 8)))
        x.stop_gradient = False
        with casting(level, "bfloat16"):
            output = call(layer, x)
        output.astype("float32").square().sum().backward()
        return [bits(each.grad) for each in (x, *layer.parameters())]

    recompute = paddle.distributed.fleet.utils.recompute
    assert gradients(recompute) == gradients(lambda layer, x: layer(x))


def test_a_scaler_can_print_its_scale_on_the_numpy_that_we_install():
    """`GradScaler.update` does this after an overflow."""
    assert float(paddle.to_tensor([8.0])) == 8


def scaled_main_grad(optimizers, has_groups=False):
    """Gradients of 3 and 4, times the scale, where Paddle's own hooks have put them."""
    layer = decorated(nn.Linear(2, 1, nn.initializer.Constant(0), bias_attr=False), "float16")
    mix_precision_utils.MixPrecisionLayer(layer, "float16")
    clip, scaler = pm.ClipGradByGlobalNorm(10), paddle.amp.GradScaler(init_loss_scaling=64)
    given = [{"params": [layer.weight]}] if has_groups else [layer.weight]
    with casting("O2", "float16"):
        loss = layer(tensor([[3, 4]], "float16")).astype("float32").sum()
    scaler.scale(loss).backward()
    assert values(layer.weight.main_grad).ravel().tolist() == [3 * 64, 4 * 64]
    return layer.weight, clip, scaler, optimizers.SGD(1.0, given, grad_clip=clip)


@on_fake_gpu
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_plain_scaler_unscales_main_grad(has_groups, is_wrapped, unscales_first):
    weight, clip, scaler, optimizer = scaled_main_grad(pm.optimizer, has_groups)
    optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer) if is_wrapped else optimizer
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (clip.last_norm, values(weight).ravel().tolist()) == (5, [-3, -4])


@on_fake_gpu
def test_minimize_steps_main_grad():
    weight, clip, scaler, optimizer = scaled_main_grad(pm.optimizer)
    scaler.minimize(optimizer, paddle.zeros([]))
    assert (clip.last_norm, values(weight).ravel().tolist()) == (5, [-3, -4])


@on_fake_gpu
def test_a_main_grad_that_stays_scaled_in_paddles_optimizer_is_refused():
    weight, _, scaler, optimizer = scaled_main_grad(paddle.optimizer)
    with pytest.raises(ValueError, match="has not unscaled the main_grad"):
        scaler.step(mix_precision_utils.MixPrecisionOptimizer(optimizer))
    assert not values(weight).any()

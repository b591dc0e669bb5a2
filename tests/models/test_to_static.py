"""Under `paddle.jit.to_static` the layer and the models give what they give eagerly."""

import copy

import paddle
import pytest

import paddle_moe as pm
from support.decoders import FAMILIES, forward, padded_batch, plain_batch, tiny_decoder
from support.models import assert_close, ids, randomise, tiny_gpt2
from support.tensors import needs_paddle_3

pytestmark = [needs_paddle_3, pytest.mark.slow]


@pytest.fixture(autouse=True)
def new_tracer():
    """Or it would go by what it has made of another test."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().clear()


def gradients_and_buffers(model):
    return {name: each.grad for name, each in model.named_parameters()} | dict(
        model.named_buffers()
    )


def assert_traced_is_eager(build, run):
    eager, traced = build(), build()
    run(eager)
    run(paddle.jit.to_static(traced))
    assert_close(gradients_and_buffers(traced), gradients_and_buffers(eager), 1e-6)


def two_batches(model, layout):
    for batch in (plain_batch(), padded_batch()):
        model.clear_gradients()
        output = forward(model, batch, layout)
        (output.loss if output.aux_loss is None else output.loss + output.aux_loss).backward()
    if isinstance(model, pm.models.CausalLM):
        model.update_balance(0.01)


@pytest.mark.parametrize("bias", [True, False], ids=["Paddle's operators", "ours"])
def test_the_layer(bias):
    layer = randomise(pm.MoELayer(6, 8, 4, 2, gated=True, activation="silu", bias=bias))
    x = paddle.randn([7, 6])
    assert_traced_is_eager(
        lambda: copy.deepcopy(layer), lambda each: each(x).square().sum().backward()
    )


@pytest.mark.parametrize("experts", [0, 4])
def test_gpt2(experts):
    assert_traced_is_eager(
        lambda: tiny_gpt2(experts=experts), lambda each: two_batches(each, pm.Layout())
    )


def test_every_family_in_one_process():
    """Having seen two widths, the tracer leaves the width open."""
    for family in FAMILIES:
        assert_traced_is_eager(
            lambda family=family: tiny_decoder(family), lambda each: two_batches(each, pm.Layout())
        )


def test_a_full_graph_is_refused():
    """Before 3.2, Paddle stops sooner, at the keywords."""
    with pytest.raises(TypeError, match=r"input_ids must be a paddle\.Tensor|keyword-only"):
        paddle.jit.to_static(tiny_decoder("llama"), full_graph=True)(**plain_batch())


@pytest.mark.ranks(2)
def test_a_sharded_model():
    layout = pm.Layout(tp=2, ep=2, expert_tp=1)
    assert_traced_is_eager(
        lambda: pm.shard_model(tiny_decoder("ernie4_5_moe"), layout),
        lambda each: two_batches(each, layout),
    )


@pytest.mark.fake_gpu
def test_under_auto_cast_the_router_and_the_loss_stay_float32():
    def run(wrap):
        model = paddle.amp.decorate(tiny_decoder("mixtral"), level="O2", dtype="bfloat16")
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16", use_promote=False):
            output = wrap(model)(**plain_batch())
        return output.loss, output.aux_loss

    for traced, eager in zip(run(paddle.jit.to_static), run(lambda model: model), strict=True):
        assert traced.dtype == paddle.float32 and traced.item() == eager.item()


def test_what_has_accumulated_outlasts_a_new_trace():
    def accumulate(model):
        for length in (5, 6, 5):
            batch = ids(length)[:, :length]
            model(batch, labels=batch).loss.backward()

    assert_traced_is_eager(tiny_gpt2, accumulate)

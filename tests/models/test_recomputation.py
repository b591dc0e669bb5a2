"""Recomputation, ours and Paddle's in both modes, changes no gradient and no count."""

import functools

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from support.decoders import forward, padded_batch, tiny_decoder
from support.models import assert_close, randomise, tiny_gpt2
from support.tensors import values

modes = pytest.mark.parametrize("reentrant", [True, False], ids=["default", "not reentrant"])


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if not each.stop_gradient}


def recomputing(model, way):
    model.recompute = way == "ours"
    for block in model.blocks if way != "ours" else ():
        block.forward = functools.partial(recompute, block.forward, use_reentrant=way == "default")
    return model


def layer_and_input():
    layer = randomise(pm.MoELayer(6, 8, 4, 2, correction_bias=True, z_loss=True))
    x = np.random.default_rng(0).normal(size=(2, 9, 6)).astype("f")
    return layer, paddle.to_tensor(x, stop_gradient=False)


@pytest.mark.parametrize("way", ["ours", "default", "not reentrant"])
@pytest.mark.parametrize("trains", [True, False], ids=["train mode", "eval mode"])
@pytest.mark.parametrize("family", ["ernie4_5_moe", "gpt2"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ranks(2))])
def test_around_our_blocks_with_dropout(way, trains, family, ranks):
    layout, found = pm.Layout(ep=ranks if trains else 1), []
    for is_recomputed in (False, True):
        model = tiny_gpt2(experts=4, attn_pdrop=0.2) if family == "gpt2" else tiny_decoder(family)
        pm.shard_model(model, layout).train() if trains else pm.shard_model(model, layout).eval()
        paddle.seed(0)
        output = forward(
            recomputing(model, way) if is_recomputed else model, padded_batch(), layout
        )
        (output.loss + output.aux_loss).backward()
        getattr(model, "update_balance", id)(0.1)
        found.append(gradients(model) | dict(model.named_buffers()) | dict(output))
    assert_close(*found)


@modes
@pytest.mark.parametrize("form", ["tensor", "tuple", "with its loss", "nested", "only the losses"])
def test_around_a_part_of_the_users(reentrant, form):
    def run(call):
        layer, x = layer_and_input()
        inner = functools.partial(call, layer) if reentrant else layer  # only that mode nests
        if form == "tuple":
            first, second = call(lambda h: (layer(h), 2 * h), x)
            y = first * second
        elif form == "with its loss":
            y = sum(call(lambda h: (layer(h), layer.aux_loss), x))
        else:
            y = call(lambda h: inner(h.tanh()) if form == "nested" else layer(h), x)
        losses = layer.aux_loss + 0.3 * layer.z_loss
        (losses if form == "only the losses" else y.square().mean() + losses).backward()
        return {"router": layer.router.weight.grad, "input": x.grad}

    ours = run(functools.partial(recompute, use_reentrant=reentrant))
    assert_close(ours, run(lambda function, x: function(x)))
    assert values(ours["router"]).any()


@modes
@pytest.mark.parametrize("trains", [True, False], ids=["train mode", "eval mode"])
def test_a_token_counts_once_where_one_of_two_micro_batches_is_recomputed(reentrant, trains):
    def run(call):
        layer, x = layer_and_input()
        layer.training, counted = trains, []
        layer.correction.count = lambda loads, are_pooled: counted.append(loads.tolist())
        (call(layer, x[0]).sum() + layer(x[1, :4]).sum()).backward()
        return sorted(counted), layer.tokens_per_expert.sum().item()

    ours = run(functools.partial(recompute, use_reentrant=reentrant))
    assert ours == run(lambda layer, x: layer(x)) and (np.sum(ours[0]), ours[1]) == (26, 8)


def test_backward_comes_to_a_blocks_router_only_after_the_later_blocks():
    """Otherwise every block's activations would be back at once."""
    model, events = tiny_decoder("mixtral", num_hidden_layers=4), []
    for index, block in enumerate(recomputing(model, "not reentrant").layers):
        block.self_attn.register_forward_post_hook(lambda *_, n=index: events.append(("run", n)))
        block.self_attn.q_proj.weight.register_hook(lambda _, n=index: events.append(("done", n)))
    output = model(**padded_batch())
    (output.loss + output.aux_loss).backward()
    assert events[4:] == [(what, n) for n in (3, 2, 1, 0) for what in ("run", "done")]


def test_ours_trains_weights_behind_a_frozen_embedding():
    found = []
    for is_recomputed in (False, True):
        model = tiny_decoder("mixtral", num_hidden_layers=3)
        model.recompute = is_recomputed
        for name, each in model.named_parameters():
            each.stop_gradient = not name.startswith("layers.1.")
        model.forward_backward([padded_batch()], aux_loss_coef=1)
        found.append(gradients(model))
    assert_close(*found)


def test_a_loss_that_cannot_reach_its_router_is_refused():
    layer, x = layer_and_input()
    recompute(layer, x.detach())
    with pytest.raises((RuntimeError, OSError), match="an input that needs a gradient"):
        layer.aux_loss.backward()


def test_a_nan_in_a_masked_token_stays_there():
    layer, x = layer_and_input()
    mask = paddle.arange(9) < 8
    expected = values(layer(x[0], mask))[:8], layer.aux_loss.item(), layer.z_loss.item()
    spoilt = layer(paddle.concat([x[0, :8], paddle.full([1, 6], np.nan)]), mask)
    np.testing.assert_allclose(values(spoilt)[:8], expected[0], atol=1e-6)
    assert (layer.aux_loss.item(), layer.z_loss.item()) == expected[1:]

"""The router's options, and what a step asks of the device."""

import contextlib
import copy
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from paddle_moe.comm import deferred_read
from support.decoders import forward, padded_batch, tiny_decoder
from support.models import assert_close, ids, own_slice, randomise, tiny_gpt2, whole_gradients
from support.ranks import on_every_rank
from support.tensors import bits, tensor, values

EVERYTHING = {"scores": "sigmoid", "correction_bias": True, "shared_experts": 2, "z_loss": True}
SWIGLU = {"bias": False}  # which in float32 on the CPU has an operator of its own
BIAS = [0.2, -0.1, 0, 0.1]


def layer_with(**options):
    layer = randomise(pm.MoELayer(6, 8, 4, 2, **{"gated": True, "activation": "silu"} | options))
    if layer.correction_bias is not None:
        layer.correction_bias.set_value(tensor(BIAS))
    return layer


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def mlp(x, w1, b1, w2, b2):
    gate, up = np.split(x @ w1 + b1, 2)
    return (gate * sigmoid(gate) * up) @ w2 + b2


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_the_options_match_a_loop_over_tokens(random, scores, renormalize):
    layer = layer_with(**EVERYTHING | {"scores": scores, "renormalize": renormalize})
    router, *weights = map(values, layer.parameters())
    x, mask = random.normal(size=(20, 6)), np.arange(20) < 17
    logits = x @ router
    own = (
        sigmoid(logits) if scores == "sigmoid" else np.exp(logits) / np.exp(logits).sum(1)[:, None]
    )
    chosen = np.argsort(-(own + BIAS))[:, :2]
    assert (np.sort(chosen) != np.sort(np.argsort(-own)[:, :2])).any(), "the bias must matter"
    expected = np.stack([mlp(row, *weights[4:]) for row in x])
    for token, experts in enumerate(chosen):
        for expert in experts:
            share = own[token, expert] / (own[token, experts].sum() if renormalize else 1)
            expected[token] += share * mlp(x[token], *(each[expert] for each in weights[:4]))
    got = layer(tensor(x), paddle.to_tensor(mask))
    np.testing.assert_allclose(values(got), expected, atol=1e-5)
    loads = np.bincount(chosen[mask].ravel(), minlength=4)
    assert layer.tokens_per_expert.tolist() == loads.tolist() and weights[4].shape == (6, 32)
    balance = 4 * (own / own.sum(1)[:, None])[mask].mean(0) @ (loads / loads.sum())
    z_loss = (np.log(np.exp(logits).sum(1)) ** 2)[mask].mean()
    assert (layer.aux_loss.item(), layer.z_loss.item()) == pytest.approx((balance, z_loss), 1e-5)


@pytest.mark.parametrize("options", [EVERYTHING | SWIGLU, {"gated": False, "activation": "gelu"}])
def test_gradients_match_finite_differences_in_both_types(random, options):
    layers = {dtype: layer_with(**options).to(dtype=dtype) for dtype in ("float32", "float64")}
    inputs = {dtype: tensor(np.cos(np.arange(30).reshape(5, 6)), dtype) for dtype in layers}

    def loss(dtype):
        layer = layers[dtype]
        total = (layer(inputs[dtype]) ** 2).sum() + layer.aux_loss
        return total if layer.z_loss is None else total + layer.z_loss

    for dtype, x in inputs.items():
        x.stop_gradient = False
        loss(dtype).backward()
    narrow, wide = ([inputs[dtype], *layers[dtype].parameters()] for dtype in layers)
    for rounded, each in zip(narrow, wide, strict=True):
        start, direction, ends = each.numpy(), random.normal(size=each.shape), []
        for distance in (1e-6, -1e-6, 0):
            each.set_value(start + distance * direction)
            ends.append(loss("float64").item())
        slope = np.sum(each.grad.numpy() * direction)
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)
        np.testing.assert_allclose(values(rounded.grad), values(each.grad), 1e-5, 1e-5)


def activated(wide, shares, gradient):
    """Through one expert whose matmuls change nothing. With the gradients of the first two."""
    (rows, width), inputs = gradient.shape, [wide.clone(), shares.clone()]
    for each in inputs:
        each.stop_gradient = False
    identities = (tensor(np.eye(size, 2 * width)[None]) for size in (2 * width, width))
    result = pm.ops.swiglu_experts(*inputs, paddle.zeros([rows, 1], "int64"), *identities)[
        :, :width
    ]
    return [result, *paddle.grad(result, inputs, gradient)]


@pytest.mark.parametrize("width", [1, 16, 37])
def test_the_activation_kernel_matches_float64_with_the_same_bits_on_every_path(random, width):
    wide = tensor(random.normal(size=(40, 2 * width)) * np.geomspace(1e-3, 300, 40)[:, None])
    shares, gradient = tensor(random.normal(size=(40, 1))), tensor(random.normal(size=(40, width)))
    (gate, up), shared = np.split(values(wide), 2, 1), values(gradient) * values(shares)
    on = np.exp(-np.logaddexp(0, -gate))
    expected = [gate * on * up * values(shares)]
    expected += [np.hstack([shared * up * on * (1 + gate * (1 - on)), shared * gate * on])]
    terms, found, first = values(gradient) * gate * on * up, set(), pm.ops.get_vector_path()
    for path in [*pm.ops.vector_paths(), first]:
        pm.ops.set_vector_path(path)
        got = activated(wide, shares, gradient)
        np.testing.assert_allclose(values(got[0]), expected[0], 1e-6, 1e-30)
        np.testing.assert_allclose(values(got[1]), expected[1], 1e-5, 1e-6)
        assert (abs(values(got[2])[:, 0] - terms.sum(1)) <= 1e-6 * abs(terms).sum(1) + 1e-30).all()
        found.add(repr(list(map(bits, got))))
    assert len(found) == 1
    assert np.isnan(values(activated(tensor([[np.nan, 1]]), tensor([[1]]), tensor([[1]]))[0])).all()


@pytest.mark.parametrize("options", [{}, SWIGLU], ids=["Paddle's operators", "ours"])
def test_what_autograd_offers_works(random, options):
    layer, x = layer_with(**options), tensor(random.normal(size=(7, 6)))
    x.stop_gradient = False
    loss = layer(x).square().sum()
    [alone] = paddle.grad(loss, [x], retain_graph=True)
    [of_w1] = paddle.grad(loss, [layer.experts.w1], retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    assert (bits(x.grad), bits(layer.experts.w1.grad)) == (bits(2 * alone), bits(2 * of_w1))
    residual = x * 1
    residual.add_(layer(residual)).sum().backward()
    loss = layer(x).square().sum()
    with paddle.no_grad():
        layer.experts.w2.scale_(2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_strided_inputs_and_gradients():
    def gradients(pack):
        layer, x = layer_with(**SWIGLU), tensor(np.cos(np.arange(42)).reshape(6, 7))
        x.stop_gradient = False
        shares, chosen = x[:2].t(), paddle.to_tensor([[0] * 7, [3] * 7]).t()
        y = layer.experts(*(pack(each) for each in (x.t(), shares, chosen)))
        y.backward(pack(tensor(np.arange(42).reshape(6, 7)).t()))
        return [bits(each) for each in (y, x.grad, layer.experts.w1.grad)]

    assert gradients(lambda each: each) == gradients(lambda each: each.contiguous())


def test_of_equal_scores_the_first_wins_and_nan_goes_somewhere():
    layer = pm.MoELayer(2, 2, 40, 3)
    layer(paddle.zeros([5, 2]))
    assert layer.tokens_per_expert.tolist() == [5] * 3 + [0] * 37
    assert np.isnan(values(layer(paddle.full([5, 2], np.nan)))).all()
    assert layer.tokens_per_expert.tolist() == [5] * 3 + [0] * 37


def test_scores_that_are_all_zero_give_no_nan():
    layer = pm.MoELayer(1, 2, 2, 1, scores="sigmoid")
    layer.router.weight.set_value(tensor([[-1, -1]]))
    assert values(layer(tensor([[1000]]))).tolist() == [[0]] and layer.aux_loss.item() == 0


@pytest.mark.parametrize("frozen", ["router", "experts", "experts.w1", "experts.w2"])
@pytest.mark.parametrize("input_too", [False, True])
def test_frozen_parts_leave_the_other_gradients_alone(random, frozen, input_too):
    whole, layer, x = layer_with(**SWIGLU), layer_with(**SWIGLU), tensor(random.normal(size=(1, 6)))
    x.stop_gradient = input_too
    for name, each in layer.named_parameters():
        each.stop_gradient = name.startswith(frozen)
    for each in (whole, layer):
        each(x).square().sum().backward()
    for got, want in zip(layer.parameters(), whole.parameters(), strict=True):
        assert got.grad is None if got.stop_gradient else bits(got.grad) == bits(want.grad)
    assert (abs(values(whole.experts.w2.grad)).sum((1, 2)) == 0).sum() == 2  # the idle ones


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_recompute(reentrant):
    whole, layer = (layer_with(**EVERYTHING, **SWIGLU) for _ in range(2))
    x = paddle.randn([9, 6])
    x.stop_gradient = False
    whole(x).square().sum().backward()
    recompute(layer, x, preserve_rng_state=False, use_reentrant=reentrant).square().sum().backward()
    for each in (whole, layer):
        each.update_balance()
    assert_close(layer.state_dict(), whole.state_dict(), 0)
    for got, want in zip(layer.parameters(), whole.parameters(), strict=True):
        assert bits(got.grad) == bits(want.grad)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "degrees",
    [{"ep": 4}, {"tp": 2, "ep": 2}, {"tp": 2, "ep": 4, "expert_tp": 1}, {"ep": 2, "expert_tp": 2}],
    ids=str,
)
def test_the_options_on_layouts(random, degrees):
    layout, batches = pm.Layout(**degrees), tensor(random.normal(size=(2, 12, 3, 6)))
    whole, layer = layer_with(**EVERYTHING), pm.shard_model(layer_with(**EVERYTHING), layout)
    for x in paddle.unbind(batches):
        for each, own in ((whole, x), (layer, own_slice(x, layout))):
            (each(own).square().mean() + each.aux_loss + each.z_loss).backward()
    assert layer.z_loss.item() == pytest.approx(whole.z_loss.item(), rel=1e-6)
    assert layer.shared_experts.down_proj.weight.shape[0] == 16 // layout.tp
    for each in (whole, layer):
        each.update_balance()
    assert bits(layer.correction_bias) == bits(whole.correction_bias) != bits(tensor(BIAS))
    pm.sync_gradients(layer.parameters(), layout)
    got = whole_gradients(layer, layout)
    del got["correction.bias"]
    assert_close(got, {name: each.grad for name, each in whole.named_parameters()})


def steered():
    """A token goes to the expert of its one large value."""
    layer = randomise(pm.MoELayer(4, 2, 4, 1, correction_bias=True))
    layer.router.weight.set_value(tensor(np.eye(4)))
    return layer


def tokens_for(*experts):
    return tensor(9 * np.eye(4)[list(experts)])


def steps_of(layer, rate=0.001):
    return (values(layer.correction_bias) / rate).round(3).tolist()


def test_the_update_goes_by_all_micro_batches_since_the_last():
    layer = steered()
    bias = layer.correction_bias
    layer(tokens_for(0, 0, 0, 0, 1, 3, 3), paddle.to_tensor([1, 1, 1, 1, 1, 0, 0]))
    layer(tokens_for(1, 2, 3))
    assert layer.tokens_per_expert.tolist() == [0, 1, 1, 1]
    layer.update_balance()
    assert steps_of(layer) == [-1, 0, 1, 1]
    layer.update_balance()
    layer(tokens_for(3))
    layer.update_balance(rate=0.002)
    assert steps_of(layer) == [1, 2, 3, -1] and layer.correction_bias is bias
    assert not any(each is bias for each in layer.parameters())


def test_evaluation_does_not_count_unless_it_trains():
    layer = steered()
    layer.eval()
    layer(tokens_for(0, 0, 0, 0))
    layer(tokens_for(1)).sum().backward()
    layer.update_balance()
    assert steps_of(layer) == [1, -1, 1, 1]


def test_the_bias_evens_out_the_load(random):
    layer, x = pm.MoELayer(4, 2, 4, 1, correction_bias=True), tensor(random.normal(1, 1, (400, 4)))
    layer.router.weight.set_value(tensor(np.diag([1.5, 0.5, 0.5, 0.5])))
    loads = []
    for _ in range(100):
        layer(x)
        layer.update_balance(0.005)
        loads.append(layer.tokens_per_expert.max().item())
    assert loads[0] > 220 and loads[-1] < 115


@pytest.mark.parametrize("cast", ["to", "astype"])
def test_the_bias_stays_float32(cast):
    layer = steered()
    layer.correction_bias.set_value(tensor([4] * 4))
    layer(tokens_for(0))
    layer.to(dtype="bfloat16") if cast == "to" else layer.astype("float16")
    layer.update_balance()
    assert steps_of(layer) == [3999, 4001, 4001, 4001]


def test_the_bias_is_copied_and_saved(tmp_path):
    layer, resumed = layer_with(**EVERYTHING), pm.MoELayer(6, 8, 4, 2, gated=True, **EVERYTHING)
    layer(paddle.ones([3, 6]))
    layer.update_balance()
    pm.save_checkpoint(tmp_path, layer)
    with pytest.warns(UserWarning, match="activation"):
        pm.load_checkpoint(tmp_path, resumed)
    twin = copy.deepcopy(layer)
    assert (
        bits(resumed.correction_bias) == bits(twin.correction_bias) == bits(layer.correction_bias)
    )
    with pytest.warns(UserWarning, match="scores .* was 'sigmoid' and is now 'softmax'"):
        pm.load_checkpoint(tmp_path, layer_with(**EVERYTHING | {"scores": "softmax"}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["DataParallel", "sync_gradients", "DistributedOptimizer"])
def test_a_layer_without_a_layout_still_goes_by_the_global_batch(how):
    layer, layout = steered(), pm.Layout()
    model = paddle.DataParallel(layer) if how == "DataParallel" else layer
    optimizer = pm.optimizer.SGD(0.0, layer.parameters())
    if how == "DistributedOptimizer":
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, layout)
    model(tokens_for(0, 0, 1) if dist.get_rank() else tokens_for(2)).sum().backward()
    if how == "sync_gradients":
        pm.sync_gradients(layer.parameters(), layout)
    optimizer.step()
    layer.update_balance()
    assert on_every_rank(steps_of(layer)) == [[-1, 0, 0, 1]] * 2


@pytest.mark.ranks(4)
def test_replicas_that_are_not_all_ranks_need_a_layout():
    layer = steered()
    layer(tokens_for(0)).sum().backward()
    pm.sync_gradients(layer.parameters(), pm.Layout(pp=2))
    with pytest.raises(ValueError, match="train this layer together.*shard_model"):
        layer.update_balance()


def test_bad_options():
    for options, error, message in [
        ({"scores": "tanh"}, ValueError, "scores is 'tanh'"),
        ({"shared_experts": -1}, ValueError, "shared_experts is -1"),
        ({"renormalize": "no"}, TypeError, "renormalize must be True or False"),
        ({"z_loss": 0.01}, TypeError, "z_loss must be True or False"),
        ({"initializer_range": -1}, ValueError, "initializer_range is -1"),
    ]:
        with pytest.raises(error, match=message):
            pm.MoELayer(2, 2, 2, **options)
    with pytest.raises(ValueError, match="correction_bias=True"):
        pm.MoELayer(2, 2, 2).update_balance()
    with pytest.raises(ValueError, match="rate is nan"):
        steered().update_balance(np.nan)


@contextlib.contextmanager
def counting_transfers():
    """Yields the names of the calls that would make the host wait for a GPU. They do run."""
    calls = []

    def spy(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: calls.append(name) or real(*a, **k))

    with contextlib.ExitStack() as stack:
        for name in ("numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"):
            stack.enter_context(spy(paddle.Tensor, name))
        for name in ("to_tensor", "bincount", "nonzero", "unique", "masked_select"):
            stack.enter_context(spy(paddle, name))
        stack.enter_context(spy(pm.ops, "download_counts"))
        yield calls


@pytest.mark.parametrize(
    "degrees",
    [
        {},
        pytest.param({"tp": 2, "ep": 2}, marks=pytest.mark.ranks(4)),
        pytest.param({"tp": 2, "expert_tp": 4}, marks=pytest.mark.ranks(4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gpt2", "ernie4_5_moe"])
def test_forward_and_backward_read_the_counts_once_a_layer_and_nothing_else(family, degrees):
    layout, batch = pm.Layout(**degrees), padded_batch()
    batch["position_ids"] = batch["position_ids"].clip(0, 11)
    model = tiny_gpt2(experts=4) if family == "gpt2" else tiny_decoder(family, num_hidden_layers=3)
    pm.shard_model(model, layout)
    for _ in range(2):
        with counting_transfers() as calls:
            output = forward(model, batch, layout)
            (output.loss + output.aux_loss).backward()
            getattr(model, "update_balance", list)()
        pm.sync_gradients(model.parameters(), layout)
    assert calls == ["download_counts"] * 2


def test_on_a_gpu_bad_ids_are_found_a_few_steps_late(monkeypatch):
    monkeypatch.setattr(deferred_read, "delay_on", lambda _: deferred_read.GPU_DELAY)
    embed = pm.sharding.VocabParallelEmbedding(paddle.nn.Embedding(31, 2), pm.Layout())
    for batch in (ids(), ids() + 31, *[ids()] * (deferred_read.GPU_DELAY - 1)):
        embed(batch)
    with pytest.raises(ValueError, match="outside the vocabulary of 31"):
        embed(ids())
    with paddle.no_grad(), pytest.raises(ValueError, match="outside the vocabulary of 31"):
        embed(ids() - 31)

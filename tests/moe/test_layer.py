import copy

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.layout.spec import spec_of
from paddle_moe.moe.router import Scoring
from support.models import assert_close, ids, own_slice, randomise, tiny_gpt2, whole_gradients
from support.tensors import bits, tensor, values

LAYOUTS = {
    "dp 4": {},
    "ep 2": {"ep": 2},
    "ep 4": {"ep": 4},
    "tp 2": {"tp": 2},
    "tp 2, ep 2": {"tp": 2, "ep": 2},
    "tp 2, ep 4, whole experts": {"tp": 2, "ep": 4, "expert_tp": 1},
    "tp 4, replicas of whole experts": {"tp": 4, "expert_tp": 1},
    "only experts are split": {"ep": 2, "expert_tp": 2},
    "tp 2, expert_tp 4": {"tp": 2, "expert_tp": 4},
    "tp 4, expert_tp 2": {"tp": 4, "ep": 2, "expert_tp": 2},
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("top_k", [1, 3])
def test_it_matches_a_loop_over_tokens(random, gated, top_k):
    layer = randomise(pm.MoELayer(6, 8, 4, top_k, gated=gated, activation="relu"))
    router, w1, b1, w2, b2 = map(values, layer.parameters())
    x, mask = random.normal(size=(10, 6)), np.arange(10) < 7
    probabilities = np.exp(x @ router) / np.exp(x @ router).sum(1, keepdims=True)
    expected, loads = np.zeros_like(x), np.zeros(4)
    for token, row in enumerate(probabilities):
        chosen = np.argsort(-row)[:top_k]
        loads[chosen] += mask[token]
        for expert in chosen:
            inner = x[token] @ w1[expert] + b1[expert]
            inner = np.maximum(inner[:8], 0) * (inner[8:] if gated else 1)
            expected[token] += row[expert] / row[chosen].sum() * (inner @ w2[expert] + b2[expert])
    np.testing.assert_allclose(
        values(layer(tensor(x), paddle.to_tensor(mask))), expected, atol=1e-5
    )
    assert layer.tokens_per_expert.tolist() == loads.tolist()
    balance = 4 * probabilities[mask].mean(0) @ (loads / loads.sum())
    assert layer.aux_loss.item() == pytest.approx(balance, rel=1e-5)
    assert copy.deepcopy(layer).aux_loss is None


def test_gradients_match_finite_differences(random):
    layer = randomise(pm.MoELayer(4, 6, 3, gated=True, activation="silu").to(dtype="float64"))
    x = tensor(random.normal(size=(5, 4)), "float64")

    def loss():
        return (layer(x) ** 2).sum() + layer.aux_loss

    loss().backward()
    for each in layer.parameters():
        start, direction, ends = each.numpy(), random.normal(size=each.shape), []
        for distance in (1e-6, -1e-6, 0):
            each.set_value(start + distance * direction)
            ends.append(loss().item())
        assert np.sum(each.grad.numpy() * direction) == pytest.approx(
            (ends[0] - ends[1]) / 2e-6, rel=1e-6
        )


@pytest.mark.ranks(4)
@pytest.mark.parametrize("degrees", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("tokens", ["spread", "all to one expert", "one for each rank"])
def test_every_layout_gives_the_gradients_of_one_process(random, degrees, tokens):
    layout = pm.Layout(**degrees)
    x = tensor(random.uniform(0.1, 1, (layout.dp if tokens == "one for each rank" else 12, 6)))

    def run(layout, x):
        crowded = tokens == "all to one expert"
        layer = randomise(pm.MoELayer(6, 20, 4, 1 if crowded else 2, gated=True))
        if crowded:
            layer.router.weight.set_value(tensor([[0, 0.5, 0, 0]] * 6))
        x.stop_gradient = False
        y = (layer if layout is None else pm.shard_model(layer, layout))(x)
        ((y**2).mean() + layer.aux_loss).backward()
        return layer, y, x.grad

    whole, expected, x_gradient = run(None, x.clone())
    layer, y, own_gradient = run(layout, own_slice(x, layout).clone())
    pm.sync_gradients(layer.parameters(), layout)
    np.testing.assert_allclose(values(y), values(own_slice(expected, layout)), atol=1e-5)
    np.testing.assert_allclose(
        values(own_gradient) / layout.dp, values(own_slice(x_gradient, layout)), atol=1e-6
    )
    assert layer.tokens_per_expert.tolist() == whole.tokens_per_expert.tolist()
    assert layer.aux_loss.item() == pytest.approx(whole.aux_loss.item(), rel=1e-6)
    assert_close(whole_gradients(layer, layout), {k: v.grad for k, v in whole.state_dict().items()})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"tp": 2}, {}], ids=["tp 2", "dp 2"])
def test_the_router_loss_has_the_same_gradient_on_every_layout(degrees):
    layout, whole = pm.Layout(**degrees), tiny_gpt2(experts=4)
    whole(ids()).aux_loss.backward()
    model = pm.shard_model(tiny_gpt2(experts=4), layout)
    model(own_slice(ids(), layout)).aux_loss.backward()
    pm.sync_gradients(model.parameters(), layout)
    got, expected = (
        values(each.transformer.h[0].mlp.router.weight.grad) for each in (model, whole)
    )
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.ranks(2)
def test_a_rank_with_an_empty_batch(random):
    layout, x = pm.Layout(ep=2), tensor(random.normal(size=(5, 6)))
    whole, layer = (randomise(pm.MoELayer(6, 8, 2)) for _ in range(2))
    whole(x).sum().backward()
    pm.shard_model(layer, layout)(x if layout.rank else paddle.zeros([0, 6])).sum().backward()
    np.testing.assert_allclose(
        values(layer.experts.w1.grad)[0], values(whole.experts.w1.grad)[layout.rank], atol=1e-5
    )


@pytest.mark.ranks(2)
def test_experts_are_sharded_in_any_model_and_marked():
    model = pm.shard_model(
        paddle.nn.Sequential(paddle.nn.Linear(6, 6), pm.MoELayer(6, 8, 4)), pm.Layout(ep=2)
    )
    assert model[1].experts.w1.shape == [2, 6, 8]
    assert [group["name"] for group in pm.create_param_groups(model, 0.1)] == [
        "default",
        "gate",
        "expert",
    ]
    with pytest.raises(ValueError, match="ep=2 does not divide num_experts=3. Use ep=1 or 3."):
        pm.shard_model(tiny_gpt2(experts=3), pm.Layout(ep=2))


@pytest.mark.parametrize(("top_k", "every"), [(1, 1), (2, 1), (3, 2)])
def test_upcycling_keeps_the_logits(top_k, every):
    model = tiny_gpt2()
    dense = model(ids(), labels=ids())
    output = pm.upcycle(model, 4, top_k, every)(ids(), labels=ids())
    np.testing.assert_allclose(values(output.logits), values(dense.logits), atol=1e-5)
    assert dense.aux_loss is None and output.loss.item() == pytest.approx(dense.loss.item())
    assert output.tokens_per_expert.sum(1).tolist() == [36 * top_k] * (2 // every)


def test_a_refused_upcycling_changes_nothing():
    model = tiny_gpt2()
    for arguments, message in [
        ((2, 3), "top_k=3 is more than"),
        ((2, 1, 3), "every=3"),
        ((0, 1), "num_experts is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            pm.upcycle(model, *arguments)
    assert model(ids()).aux_loss is None


def test_a_copy_keeps_its_marks_and_ties():
    twin = copy.deepcopy(pm.shard_model(tiny_gpt2(experts=2), pm.Layout()))
    mlp = twin.transformer.h[0].mlp
    assert mlp.experts.w1.is_expert and mlp.router.weight.is_gate and spec_of(mlp.experts.w1).shard
    assert twin.lm_head.weight is twin.transformer.wte.weight
    assert np.array_equal(values(twin(ids()).logits), values(tiny_gpt2(experts=2)(ids()).logits))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"tp": 2}, {"ep": 2}, {"pp": 2}], ids=str)
def test_a_gpt2_is_upcycled_alike_before_and_after_it_is_sharded(degrees):
    layout = pm.Layout(**degrees)
    after = pm.upcycle(pm.shard_model(tiny_gpt2(), layout), 2, 1)
    before = pm.shard_model(pm.upcycle(tiny_gpt2(), 2, 1), layout)
    assert_close(after.state_dict(), before.state_dict(), 0)


def test_upcycled_experts_have_the_models_names():
    weight = tiny_gpt2(experts=2).transformer.h[1].mlp.experts.w1
    with pytest.warns(RuntimeWarning, match=r"'transformer\.h\.1\.mlp\.experts\.w1'"):
        pm.ClipGradByGlobalNorm(1)([(weight, tensor([np.nan]))])


@pytest.mark.parametrize("kind", [paddle.optimizer.SGD, paddle.optimizer.AdamW, pm.optimizer.AdamW])
@pytest.mark.parametrize("stepped_before", [False, True])
def test_an_optimizer_that_was_made_before_upcycling(kind, stepped_before):
    def step(optimizer):
        model(ids(), labels=ids()).loss.backward()
        optimizer.step()

    model = tiny_gpt2()
    early = kind(parameters=pm.create_param_groups(model, 0.1))
    if stepped_before:
        step(early)
    pm.upcycle(model, 2, 1)
    before = list(map(bits, model.parameters()))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="made before upcycle.* Make the optimizer after"):
            step(early)
    assert list(map(bits, model.parameters())) == before


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_old_optimizer_is_no_fault_once_the_experts_have_one(goes_on):
    model = tiny_gpt2()
    early = paddle.optimizer.SGD(0.1, model.parameters())
    experts = pm.upcycle(model, 2, 1).transformer.h[0].mlp.experts
    late, before = pm.optimizer.SGD(0.1, experts.parameters()), values(experts.w1)
    model(ids(), labels=ids()).loss.backward()
    for optimizer in (early, late) if goes_on else (late,):
        optimizer.step()
    assert not np.array_equal(values(experts.w1), before)


def test_half_type_routers_score_in_float32():
    router = pm.MoELayer(2, 2, 2).router
    assert router.weight.name.startswith("linear_")
    router.weight.set_value(tensor([[1, 1], [0, 2**-10]]))
    router.to(dtype="bfloat16")
    logits = router(tensor([[1, 1]], "bfloat16"))  # 1 + 2**-10 is 1 in bfloat16
    routing = Scoring().route(logits, 1, None, None)
    assert (routing.chosen.tolist(), routing.probabilities.dtype) == ([[1]], paddle.float32)


def test_biases_are_added_to_blocks_and_not_looked_up_for_each_row():
    """The gradient of a look-up is what a GPU adds atomically, in the bias's own type."""

    def look_ups(node):
        inside = sum(look_ups(each) for each in node.next_functions if each is not None)
        return inside + any(kind in node.name() for kind in ("IndexSelect", "Gather", "Embedding"))

    def of_layer(bias):
        layer = pm.MoELayer(4, 4, 1, 1, bias=bias)
        return look_ups(layer(paddle.ones([3, 4])).grad_fn)

    assert of_layer(bias=True) == of_layer(bias=False) > 0


@pytest.mark.paddle_kernels
def test_bfloat16_bias_gradients_over_many_tokens(gpu):
    layer = pm.MoELayer(4, 4, 1, 1, activation="relu")
    layer.experts.b1.set_value(tensor(np.ones((1, 4))))
    layer.experts.w2.set_value(tensor(np.eye(4)[None]))
    layer.to(dtype="bfloat16")
    layer(tensor(np.zeros((8192, 4)), "bfloat16")).astype("float32").sum().backward()
    for bias in (layer.experts.b1, layer.experts.b2):
        assert values(bias.grad).tolist() == [[8192] * 4]

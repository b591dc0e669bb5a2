"""Which kernel attention takes on a GPU, on emulated kernels that fail where the real ones do."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.recompute import recompute
from paddle.nn import functional

import paddle_moe as pm
from paddle_moe.models.attention import attend
from paddle_moe.models.batches import TokenBatch
from support.decoders import tiny_decoder
from support.models import tiny_gpt2
from support.ranks import on_every_rank
from support.tensors import tensor, values

LENGTH = 96
PLACES = np.arange(LENGTH)
MASKS = {"plain": None, "packed": 1 + (PLACES >= 70), "left-padded": 1 * (PLACES >= 70)}


def batch_of(kind):
    ids = paddle.to_tensor(np.random.default_rng(0).integers(31, size=(2, LENGTH)))
    mask = None if MASKS[kind] is None else paddle.to_tensor(np.tile(MASKS[kind], (2, 1)))
    return {"input_ids": ids, "labels": ids, "attention_mask": mask}


def long_model(family, dropout=0.0):
    if family == "gpt2":
        return tiny_gpt2(n_head=2, n_positions=LENGTH, attn_pdrop=dropout)
    return tiny_decoder(family, head_dim=8, attention_dropout=dropout)


def heads(random, dtype="float32", count=4):
    return tensor(random.normal(size=(2, LENGTH, count, 8)), dtype)


@pytest.mark.parametrize("window", [LENGTH, 7])
@pytest.mark.parametrize("kind", MASKS)
def test_plain_operators_follow_float64(random, kind, window):
    given = batch_of(kind)
    query, key, value = heads(random), heads(random, count=2), heads(random, count=2)
    batch = TokenBatch(given["input_ids"], given["attention_mask"])
    found = attend(query, key, value, batch.within(window), 0.3, paddle.nn.Dropout(0))
    numbers = np.ones(LENGTH) if MASKS[kind] is None else MASKS[kind]
    is_seen = np.tril(numbers[:, None] == numbers) & (numbers > 0)
    is_seen = np.triu(is_seen, 1 - window)
    key, value = (values(each).repeat(2, 2) for each in (key, value))
    weights = np.exp(0.3 * np.einsum("bqhd,bkhd->bhqk", values(query), key)) * is_seen
    weights /= weights.sum(-1, keepdims=True).clip(1e-300)
    expected = np.einsum("bhqk,bkhd->bqhd", weights, value).reshape(2, LENGTH, -1)
    np.testing.assert_allclose(values(found), expected, atol=1e-5)


@pytest.mark.fake_gpu
def test_flash_attention_keeps_to_a_sliding_window(random):
    x, dropout = heads(random, "bfloat16"), paddle.nn.Dropout(0)
    for mask in (None, paddle.to_tensor(np.stack([MASKS["packed"], 1 * (PLACES < 70)]))):
        batch = TokenBatch(batch_of("plain")["input_ids"], mask).within(7)
        with mock.patch.object(TokenBatch, "bias", side_effect=AssertionError("a dense mask")):
            found = attend(x, x, x, batch, 8**-0.5, dropout)
        expected = attend(*[x.astype("float64")] * 3, batch, 8**-0.5, dropout)
        np.testing.assert_allclose(values(found), values(expected), atol=0.03)


@pytest.mark.fake_gpu
def test_the_emulated_float32_kernel_has_the_faults_of_the_real_one(monkeypatch, random):
    given = batch_of("packed")
    bias, x = TokenBatch(given["input_ids"], given["attention_mask"]).bias(), heads(random)
    is_nan = np.isnan(values(functional.scaled_dot_product_attention(x, x, x, bias)))
    assert is_nan[:, 70:].all() and not is_nan[:, :70].any()
    monkeypatch.setattr("fakes.memory_efficient.architecture", 120)
    with pytest.raises(RuntimeError, match="should not be launched"):
        functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.fake_gpu
@pytest.mark.parametrize("architecture", [90, 100])
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_float32_trains_on_any_gpu(monkeypatch, family, kind, architecture):
    monkeypatch.setattr("fakes.memory_efficient.architecture", architecture)
    model = long_model(family)
    (loss := model(**batch_of(kind)).loss).backward()
    expected = long_model(family).to(dtype="float64")(**batch_of(kind)).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert all(np.isfinite(values(each.grad)).all() for each in model.parameters())


@pytest.mark.parametrize(
    "tp",
    [
        pytest.param(1, marks=pytest.mark.fake_gpu),
        pytest.param(2, marks=[pytest.mark.fake_gpu, pytest.mark.ranks(2)]),
    ],
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("level", ["cast", "O1"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_every_bf16_batch_takes_flash_attention(family, level, dropout, tp):
    model = pm.shard_model(long_model(family, dropout), pm.Layout(tp=tp))
    model = model.to(dtype="bfloat16") if level == "cast" else model
    model.train()
    dense = mock.patch.object(TokenBatch, "bias", side_effect=AssertionError("a dense mask"))
    for kind in MASKS:
        with dense, paddle.amp.auto_cast(level == "O1", dtype="bfloat16"):
            loss = model(**batch_of(kind)).loss
        loss.backward()
        assert np.isfinite(loss.item())


@pytest.mark.fake_gpu
@pytest.mark.ranks(2)
def test_flash_dropout_differs_across_tp_and_is_drawn_again_for_recomputation(random):
    dropout = pm.sharding.ParallelDropout(paddle.nn.Dropout(0.5), pm.Layout(tp=2), split=True)
    x, batch = heads(random, "bfloat16"), TokenBatch(batch_of("plain")["input_ids"])
    x.stop_gradient = False

    def run(call):
        paddle.seed(0)
        x.clear_gradient(False)
        first, second = (call(lambda x: attend(x, x, x, batch, 1, dropout), x) for _ in range(2))
        (first + second).astype("float32").square().sum().backward()
        return values(first), values(second), values(x.grad), paddle.rand([1]).item()

    first, second, gradient, next_number = run(lambda function, x: function(x))
    assert not np.array_equal(first, second) and not np.array_equal(*on_every_rank(first))
    assert len(set(on_every_rank(next_number))) == 1
    np.testing.assert_allclose(run(recompute)[2], gradient, atol=0.02 * abs(gradient).max())

"""`resize_token_embeddings`, against NumPy and a model that was made with the new size."""

from functools import partial

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.files import tensor_files
from paddle_moe.models import GPT2Config, GPT2Model
from support.decoders import tiny_decoder
from support.models import TINY, ids, own_slice, state_bits, tiny_gpt2

MODELS = {
    "untied": partial(tiny_decoder, "llama", pad_token_id=1, num_hidden_layers=4),
    "tied, with a bias": partial(tiny_decoder, "ernie4_5_moe", use_bias=True, num_hidden_layers=4),
    "gpt2": partial(tiny_gpt2, n_layer=4),
    "untied gpt2": partial(tiny_gpt2, tie_word_embeddings=False, n_layer=4),
}
ON_FOUR = [pytest.mark.slow, pytest.mark.ranks(4)]
LAYOUTS = [{"tp": 4}, {"tp": 2, "pp": 2}, {"pp": 4}, {"tp": 2}]
LAYOUTS = [pytest.param(each, marks=ON_FOUR, id=str(each)) for each in LAYOUTS]


def made_with(size, make):
    model, old = make(vocab_size=size), make().state_dict()
    for name, each in model.state_dict().items():
        rows = old[name].numpy()
        if len(rows) == 31:
            means = np.repeat(rows.astype("float64").mean(0)[None], size, 0)
            rows = np.concatenate([rows, means])[:size].astype("float32")
        each.set_value(rows)
    return model


def optimizer_of(model, layout, kind=pm.optimizer.AdamW):
    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
    if kind is not pm.optimizer.AdamW:
        return kind(0.01, parameters=model.parameters(), grad_clip=clip)
    inner = kind(0.01, parameters=pm.create_param_groups(model, 0.1), grad_clip=clip)
    return pm.optimizer.DistributedOptimizer(inner, layout)


def step(model, optimizer, layout):
    batch = own_slice(model.config.vocab_size - 1 - ids() % model.config.vocab_size, layout)
    loss = model.forward_backward([{"input_ids": batch, "labels": batch}], optimizer=optimizer).loss
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


@pytest.mark.parametrize("degrees", [pytest.param({}, id="alone"), *LAYOUTS[:3]])
@pytest.mark.parametrize("size", [37, 5])
@pytest.mark.parametrize("kind", MODELS)
def test_it_trains_as_a_model_of_that_size(kind, size, degrees):
    layout, make = pm.Layout(**degrees), MODELS[kind]
    model, expected = (pm.shard_model(each, layout) for each in (make(), made_with(size, make)))
    model.resize_token_embeddings(size)
    assert model.config == expected.config
    assert state_bits(model.state_dict()) == state_bits(expected.state_dict())
    assert len(model.parameters()) == len(expected.parameters())
    losses = [step(each, optimizer_of(each, layout), layout) for each in (model, expected)]
    assert losses[0] == losses[1]
    assert state_bits(model.state_dict()) == state_bits(expected.state_dict())


@pytest.mark.parametrize("degrees", [pytest.param({}, id="alone", marks=ON_FOUR[0]), LAYOUTS[1]])
@pytest.mark.parametrize("kind", MODELS)
def test_checkpoints_and_exports_have_the_new_size(shared_path, kind, degrees):
    layout, make = pm.Layout(**degrees), MODELS[kind]
    model, resumed = (pm.shard_model(each, layout) for each in (make(), make(vocab_size=34)))
    model.resize_token_embeddings(33, pad_to_multiple_of=2)
    step(model, optimizer := optimizer_of(model, layout), layout)
    pm.save_checkpoint(shared_path / "run", model, optimizer)
    pm.load_checkpoint(shared_path / "run", resumed, optimizer_of(resumed, layout))
    model.save_pretrained(shared_path / "export")
    exported = type(model).from_pretrained(shared_path / "export", layout=layout, progress=False)
    for each in (resumed, exported):
        assert state_bits(each.state_dict()) == state_bits(model.state_dict())


@pytest.mark.parametrize("degrees", [pytest.param({}, id="alone"), *LAYOUTS[2:]])
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("kind", [pm.optimizer.AdamW, paddle.optimizer.AdamW], ids=["ours", "own"])
def test_an_earlier_optimizer_raises_on_every_rank(kind, has_stepped, degrees):
    layout = pm.Layout(**degrees)
    model, expected = (pm.shard_model(MODELS["gpt2"](), layout) for _ in range(2))
    optimizer = optimizer_of(model, layout, kind)
    model.resize_token_embeddings(31)  # which changes nothing
    if has_stepped:
        step(model, optimizer, layout)
        step(expected, optimizer_of(expected, layout, kind), layout)
    for size in (32, 33):
        model.resize_token_embeddings(size)
        expected.resize_token_embeddings(size)
    with pytest.raises(RuntimeError, match="made before resize_token_embeddings"):
        step(model, optimizer, layout)
    model.clear_gradients()
    for each in (model, expected):
        step(each, optimizer_of(each, layout, kind), layout)
    assert state_bits(model.state_dict()) == state_bits(expected.state_dict())


def test_an_earlier_list_of_parameters_raises():
    parameters = (model := tiny_gpt2()).parameters()
    model.resize_token_embeddings(33)
    model(ids(), labels=ids()).loss.backward()
    with pytest.raises(RuntimeError, match="list of parameters, was made before"):
        pm.optimizer.AdamW(parameters=parameters).step()


@pytest.mark.parametrize(
    "kind", [pm.optimizer.Muon, pm.optimizer.SGD, pm.optimizer.Adam, paddle.optimizer.Momentum]
)
def test_any_later_optimizer_trains_the_new_rows(kind):
    (model := tiny_gpt2()).resize_token_embeddings(33)
    before = model.lm_head.weight.numpy()
    step(model, kind(0.1, parameters=model.parameters()), pm.Layout())
    assert (model.lm_head.weight.numpy() != before)[31:].all()


def test_the_dtype_the_attributes_and_the_padding_token_stay():
    model = tiny_decoder("llama", pad_token_id=-1).to(dtype="bfloat16")
    old = tensor_files.to_array(model.lm_head.weight)
    model.embed_tokens.weight.stop_gradient, model.lm_head.weight.need_clip = True, False
    model.resize_token_embeddings(32)
    new = tensor_files.to_array(model.lm_head.weight)
    assert np.array_equal(new, [*old, old.astype("float64").mean(0).astype(old.dtype)])
    assert model.embed_tokens.weight.stop_gradient and not model.lm_head.weight.need_clip
    assert new.dtype == old.dtype and model.config.pad_token_id == 30


def test_a_gpt2_without_a_head_leaves_the_callers_config():
    model = GPT2Model(config := GPT2Config(**TINY))
    model.resize_token_embeddings(33)
    assert model(ids() + 2).last_hidden_state.shape == [4, 9, 16]
    assert (config.vocab_size, model.config.vocab_size) == (31, 33)


def test_misuse_changes_nothing():
    model = tiny_decoder("llama")
    before, config = state_bits(model.state_dict()), model.config
    for size, message in [(0, "new_num_tokens is 0"), (7, "pad_token_id=7"), (2**40, "or less")]:
        with pytest.raises(ValueError, match=message):
            model.resize_token_embeddings(size)
    assert state_bits(model.state_dict()) == before and model.config is config
    model.lm_head = paddle.nn.Sequential(model.lm_head)
    with pytest.raises(ValueError, match="changed, to a Sequential"):
        model.resize_token_embeddings(33)
    with pytest.raises(ValueError, match="part of a GPT2LMHeadModel"):
        tiny_gpt2().transformer.resize_token_embeddings(33)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_misuse_on_several_ranks():
    layout = pm.Layout(tp=2)
    with pytest.raises(ValueError, match="resize to 32 and 33 tokens"):
        pm.shard_model(tiny_gpt2(), layout).resize_token_embeddings(32 + layout.dp_rank)
    wrapped = paddle.DataParallel(model := tiny_gpt2())
    with pytest.raises(ValueError, match="inside a DataParallel"):
        model.resize_token_embeddings(33)
    assert wrapped(ids()).logits.shape[-1] == 31

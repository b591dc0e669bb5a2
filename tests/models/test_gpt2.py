import dataclasses
import json

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file, save_file

import paddle_moe as pm
from paddle_moe.models import GPT2Config, GPT2LMHeadModel, GPT2Model
from paddle_moe.models.files.source import locate
from support.models import (
    TINY,
    assert_close,
    ids,
    own_slice,
    state_bits,
    tiny_gpt2,
    whole_gradients,
)
from support.ranks import on_every_rank
from support.tensors import pairs, values

GPT2 = "openai-community/gpt2"
FOX = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize(
    "tp", [1, *(pytest.param(tp, marks=pytest.mark.ranks(tp)) for tp in (2, 3))]
)
def test_pretrained_gpt2_has_the_known_loss_and_norm(tp):
    layout, model = pm.Layout(tp=tp), GPT2LMHeadModel.from_pretrained(GPT2)
    pm.shard_model(model, layout)
    fox = paddle.to_tensor([FOX])
    output, clip = model(fox, labels=fox), pm.ClipGradByGlobalNorm(1, layout=layout)
    output.loss.backward()
    clip(pairs(model.parameters()))
    assert (output.loss.item(), clip.last_norm) == pytest.approx((5.090511, 64.93806), rel=1e-4)
    assert (
        output.logits.shape == [1, 10, 50257]
        and model.lm_head.weight is model.transformer.wte.weight
    )

    replicated = 1024 * 768 + 74 * 768  # positions, norms and the biases of c_proj
    held = sum(int(each.size) for each in model.parameters())
    assert held - replicated == pytest.approx((124_439_808 - replicated) / tp, rel=1e-4)
    saved = load_file(locate(GPT2, None, str, False) / "model.safetensors")
    for name, each in pm.gather_state_dict(model, layout).items():
        key = name.removeprefix("transformer.").replace("lm_head", "wte")
        assert np.array_equal(each.numpy().view(np.uint32), saved[key].view(np.uint32)), name


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("tp", [2, 4])
def test_a_sharded_model_matches_one_process(tp, tied):
    layout, labels = pm.Layout(tp=tp), ids()
    labels[0, 2:] = -100  # so the data-parallel ranks count different numbers of tokens
    whole, model = (tiny_gpt2(tie_word_embeddings=tied) for _ in range(2))
    expected = whole(ids(), labels=labels)
    expected.loss.backward()
    output = pm.shard_model(model, layout)(
        own_slice(ids(), layout), labels=own_slice(labels, layout)
    )
    output.loss.backward()
    pm.sync_gradients(model.parameters(), layout)
    assert np.mean(on_every_rank(output.loss.item())) == pytest.approx(
        expected.loss.item(), rel=1e-6
    )
    np.testing.assert_allclose(
        values(output.logits), values(own_slice(expected.logits, layout)), atol=1e-5
    )
    assert_close(whole_gradients(model, layout), {k: v.grad for k, v in whole.state_dict().items()})


@pytest.mark.ranks(2)
def test_dropout_keeps_the_replicas_together():
    layout = pm.Layout(tp=2)
    paddle.seed(dist.get_rank())
    model = pm.shard_model(
        tiny_gpt2(experts=2, resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3), layout
    )
    losses = [model(ids(), labels=ids()).loss for _ in range(2)]
    losses[0].backward()
    pm.optimizer.SGD(1.0, model.parameters()).step()
    assert losses[0].item() != losses[1].item() and pm.check_replicas(model, layout) == []


@pytest.mark.ranks(2)
def test_layouts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="tp=2 does not divide n_head=3. Use tp=1 or 3."):
        pm.shard_model(tiny_gpt2(n_head=3, n_embd=12), pm.Layout(tp=2))
    with pytest.raises(ValueError, match="only a GPT2LMHeadModel is split into stages"):
        pm.shard_model(tiny_gpt2().transformer, pm.Layout(pp=2))


@pytest.mark.ranks(2)
def test_a_sharded_model_saves_whole(shared_path):
    pm.shard_model(tiny_gpt2().transformer, pm.Layout(tp=2)).save_pretrained(shared_path)
    loaded = GPT2Model.from_pretrained(shared_path)
    assert state_bits(loaded.state_dict()) == state_bits(tiny_gpt2().transformer.state_dict())


def test_the_loss_is_shifted_and_skips_ignored_labels():
    labels = ids()
    labels[:, 3] = -100
    output = tiny_gpt2()(ids(), labels=labels)
    logits, targets = values(output.logits)[:, :-1], labels.numpy()[:, 1:]
    losses = (
        np.log(np.exp(logits).sum(-1))
        - np.take_along_axis(logits, targets.clip(0)[..., None], -1)[..., 0]
    )
    assert output.loss.item() == pytest.approx(losses[targets != -100].mean(), rel=1e-6)


def test_masked_tokens_are_not_seen():
    model, other, mask = tiny_gpt2(), ids(), paddle.ones([4, 9])
    other[:, :2], mask[:, :2] = 7, 0
    first, second = (values(model(each, mask).logits) for each in (ids(), other))
    assert np.isfinite(first).all() and np.array_equal(first[:, 2:], second[:, 2:])


@pytest.mark.parametrize(
    "changes",
    [{}, {"tie_word_embeddings": False, "n_inner": 24, "scale_attn_by_inverse_layer_idx": True}],
)
@pytest.mark.transformers
def test_transformers_loads_the_folder_and_agrees(tmp_path, changes):
    import torch
    import transformers

    model = tiny_gpt2(**changes)
    model.save_pretrained(tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        output_loading_info=True,
        attn_implementation="eager",  # its default ignores scale_attn_by_inverse_layer_idx
    )
    assert not any(report.values())
    # In float32, PyTorch's first pass of a process is sometimes off by 1e-5.
    batch, theirs = torch.tensor(ids().numpy()), theirs.double()
    expected, output = theirs(batch, labels=batch), model(ids(), labels=ids())
    np.testing.assert_allclose(values(output.logits), expected.logits.detach().numpy(), atol=1e-5)
    assert output.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.ranks(2))])
def test_position_ids_undo_padding_on_the_left(tp):
    model, plain = pm.shard_model(tiny_gpt2(), pm.Layout(tp=tp)), ids(batch=1)
    padded = paddle.concat([paddle.zeros([1, 5], "int64"), plain], axis=1)  # past n_positions
    mask = (paddle.arange(14) >= 5).astype("int64").unsqueeze(0)
    positions = (mask.cumsum(1) - 1).clip(0)
    for copies in (1, 2):  # one row of positions serves every sequence
        got = model(padded.tile([copies, 1]), mask.tile([copies, 1]), position_ids=positions).logits
        np.testing.assert_allclose(values(got)[-1:, 5:], values(model(plain).logits), atol=1e-5)


def test_bad_position_ids():
    for positions, error, message in [
        (paddle.full([4, 9], -1, "int64"), ValueError, "position_ids hold -1"),
        (paddle.full([4, 9], 12, "int64"), ValueError, "position_ids hold 12, but n_positions=12"),
        (paddle.zeros([4, 8], "int64"), ValueError, "position_ids has the shape"),
        (paddle.zeros([4, 9]), TypeError, "position_ids has dtype"),
        ([0] * 9, TypeError, "position_ids must be a paddle.Tensor"),
    ]:
        with pytest.raises(error, match=message):
            tiny_gpt2()(ids(), position_ids=positions)


@pytest.fixture
def folder(tmp_path):
    tiny_gpt2().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("files", [1, 3])
def test_checkpoints_as_they_come(folder, prefix, dtype, files):
    saved = load_file(folder / "model.safetensors")
    arrays = {prefix + k.removeprefix("transformer."): v.astype(dtype) for k, v in saved.items()}
    arrays[f"{prefix}h.0.attn.bias"] = np.ones((1, 1, 12, 12), bool)
    arrays["lm_head.weight"] = arrays[f"{prefix}wte.weight"]
    (folder / "model.safetensors").unlink()
    homes = {
        key: f"model{f'-{i % files}' * (files > 1)}.safetensors" for i, key in enumerate(arrays)
    }
    for home in set(homes.values()):
        save_file({key: each for key, each in arrays.items() if homes[key] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    model = GPT2LMHeadModel.from_pretrained(folder)
    assert not model.training
    for name, expected in saved.items():
        np.testing.assert_array_equal(
            model.state_dict()[name].numpy(), expected.astype(dtype).astype("f")
        )


def test_keys_that_do_not_fit_are_named(folder):
    arrays = load_file(folder / "model.safetensors")
    arrays["stray"] = arrays.pop("transformer.ln_f.bias")
    arrays["transformer.wpe.weight"] = np.ones((3, 16), "f")
    save_file(arrays, folder / "model.safetensors")
    expected = r"Missing: .*ln_f.bias. Unexpected: stray. Misshapen: .*wpe.* \[3, 16\], .*\[12, 16"
    with pytest.raises(ValueError, match=expected):
        GPT2LMHeadModel.from_pretrained(folder)


def test_files_that_cannot_be_read_are_named(folder):
    weights, config = folder / "model.safetensors", folder / "config.json"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="model.safetensors is damaged"):
        GPT2Model.from_pretrained(folder)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="neither model.safetensors nor"):
        GPT2Model.from_pretrained(folder)
    for text, message in [
        ("{", "not valid JSON"),
        ('{"model_type": "llama"}', "plain GPT-2"),
        ('{"n_head": "4"}', "n_head"),
    ]:
        config.write_text(text)
        with pytest.raises(ValueError, match=f"config.json.* {message}"):
            GPT2Model.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        GPT2Model.from_pretrained(folder / "nowhere")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY, indent=1), encoding, newline="\r\n")
    assert GPT2Config.from_json_file(tmp_path / "config.json") == GPT2Config(**TINY)


@pytest.mark.parametrize(
    ("batch", "labels", "message"),
    [
        ([[1] * 13], None, "n_positions=12"),
        ([[31]], None, "ids hold 31"),
        ([[1, 2]], [[1, -5]], "labels hold -5"),
        ([1], None, "shape"),
    ],
)
def test_bad_batches(batch, labels, message):
    with pytest.raises(ValueError, match=message):
        tiny_gpt2()(paddle.to_tensor(batch), labels=labels and paddle.to_tensor(labels))


@pytest.mark.parametrize("n_embd", [10**4, 10**12, 10**40])
def test_a_huge_width_is_refused_at_once(n_embd):
    too_wide = "n_embd is .* It must be 268435456 or less"
    remedy = r"n_head=7 .* Use n_head=1, 2, 4, 5, .* or another divisor"
    with pytest.raises(ValueError, match=too_wide if n_embd > 2**28 else remedy):
        GPT2Config(n_embd=n_embd, n_head=7)


def test_the_output_is_a_dataclass_and_a_dict_of_its_tensors():
    output = tiny_gpt2()(ids(), labels=ids())
    assert list(output) == ["last_hidden_state", "tokens", "loss", "logits"]
    assert output["loss"] is output.loss
    without = dataclasses.replace(output, logits=None)
    assert (without.logits, without.aux_loss, set(without)) == (
        None,
        None,
        set(output) - {"logits"},
    )
    doubled = paddle.utils.map_structure(lambda each: 2 * each, output)
    assert doubled.loss.item() == 2 * output.loss.item()

"""An export replaces its own files and a model's, and keeps or refuses all others."""

import json
import random
import shutil
from zlib import crc32

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import paddle_moe as pm
from paddle_moe.models import GPT2LMHeadModel, GPT2Model
from paddle_moe.models.files import export
from support.decoders import FAMILIES, load, tiny_decoder
from support.folders import beside_the_model, contents, write
from support.models import state_bits, tiny_gpt2

CONFIG, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"
TOKENIZER, TEMPLATE = "tokenizer.json", "additional_chat_templates/tools.jinja"
FIRST = {TOKENIZER: b"first", "merges.txt": b"first", GENERATION: b'{"eos_token_id": 1}'}
SECOND = {TOKENIZER: b"second", TEMPLATE: b"second", GENERATION: b'{"eos_token_id": 2}'}


def model_with(companions, family="llama", **changes):
    (model := tiny_decoder(family, **changes)).companions = companions
    return model


def as_from_the_hub(model, folder, tensors=(), **metadata):
    model.save_pretrained(folder)
    for each in folder.glob(".export*"):
        each.unlink()
    arrays = load_file(folder / WEIGHTS) | {key: np.ones(2, "f") for key in tensors}
    save_file(arrays, folder / WEIGHTS, metadata or None)


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def assert_refused(model, folder, message):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=f"{message}.*Export to another folder"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def assert_holds(folder, model):
    read = GPT2LMHeadModel.from_pretrained if isinstance(model, GPT2LMHeadModel) else load
    loaded = read(folder, dtype=model.lm_head.weight.dtype)
    assert model.config.to_dict().items() <= loaded.config.to_dict().items()
    assert state_bits(loaded.state_dict()) == state_bits(model.state_dict())


@pytest.mark.parametrize("companions", [{}, FIRST], ids=["no tokenizer", "a tokenizer"])
def test_the_users_tokenizer_outlasts_a_cast_an_upcycle_and_an_edit(tmp_path, companions):
    (model := model_with(companions)).save_pretrained(tmp_path)
    write(tmp_path, {TOKENIZER: b"mine"})

    def edited():
        edit_config(tmp_path, eos_token_id=5)
        return load(tmp_path)

    for change in (lambda: model.to(dtype="float64"), lambda: pm.upcycle(model, 2, 1), edited):
        (changed := change()).save_pretrained(tmp_path)
        assert_holds(tmp_path, changed)
        assert beside_the_model(tmp_path) == companions | {TOKENIZER: b"mine"}


def test_two_tokenizers_are_never_mixed(tmp_path):
    write(tmp_path, mine := {"vocab.json": b"mine", "tokenizer_config.json": b"{}"})
    model_with(FIRST).save_pretrained(tmp_path)
    assert beside_the_model(tmp_path) == mine | {GENERATION: FIRST[GENERATION]}
    assert_refused(model_with(SECOND), tmp_path, "vocab.json, of a tokenizer that is not this")
    write(tmp_path / "part", {"special_tokens_map.json": b"{}"})
    assert_refused(model_with(FIRST), tmp_path / "part", "special_tokens_map.json, which would mix")
    write(tmp_path / "template", {TEMPLATE: b"mine"})
    model_with(SECOND).save_pretrained(tmp_path / "template")
    assert beside_the_model(tmp_path / "template") == SECOND | {TEMPLATE: b"mine"}


@pytest.mark.parametrize("name", ["chat_template.jinja", "vocab.txt"])
def test_a_file_of_the_users_keeps_no_earlier_models_tokenizer(tmp_path, name):
    model_with(FIRST).save_pretrained(tmp_path)
    write(tmp_path, mine := {name: b"mine"})
    tiny_gpt2().save_pretrained(tmp_path)
    assert beside_the_model(tmp_path) == mine


def test_a_stray_vocabulary_does_not_displace_the_models_tokenizer(tmp_path):
    write(tmp_path / "stray", mine := {"vocab.txt": b"mine"})
    assert_refused(model_with(FIRST), tmp_path / "stray", "vocab.txt, which would mix")
    model_with(FIRST).save_pretrained(folder := tmp_path / "export")
    write(folder, mine)
    model_with(FIRST).save_pretrained(folder)
    assert beside_the_model(folder) == FIRST | mine
    (folder / TOKENIZER).unlink()
    assert_refused(model_with(FIRST), folder, "vocab.txt, which would mix")


def test_an_export_over_its_source_does_not_take_over_the_tokenizer(tmp_path):
    as_from_the_hub(model_with(FIRST), tmp_path)
    model = load(tmp_path)
    write(tmp_path, changed := {"merges.txt": b"mine"})
    for each in (model, load(tmp_path), tiny_gpt2()):
        each.save_pretrained(tmp_path)
        assert beside_the_model(tmp_path) == FIRST | changed
    assert_refused(model_with({GENERATION: SECOND[GENERATION]}), tmp_path, "model's eos_token_id")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (CONFIG, b'{"rate": 0.1}'),
        (CONFIG, b'{"model_type": "llama", "steps": 9}'),
        (CONFIG, b"rate: 0.1"),
        (WEIGHTS, b"mine"),
        (".export.json", b"mine"),
        (f"{TOKENIZER}/inside", b"mine"),
        ("additional_chat_templates", b"mine"),
    ],
)
def test_a_file_of_the_users_that_is_in_the_way(tmp_path, name, content):
    write(tmp_path, {name: content})
    assert_refused(model_with(SECOND), tmp_path, name.partition("/")[0])


def test_nothing_is_written_through_a_link_to_another_folder(tmp_path):
    write(tmp_path, {"elsewhere/notes": b"mine", "export/notes": b"mine"})
    (tmp_path / "export" / TEMPLATE).parent.symlink_to(tmp_path / "elsewhere")
    assert_refused(model_with(SECOND), tmp_path / "export", "additional_chat_templates")


def test_weights_and_a_config_that_the_user_has_changed(tmp_path):
    tiny_decoder("llama").save_pretrained(tmp_path)
    original = contents(tmp_path)
    write(tmp_path, {WEIGHTS: original[WEIGHTS][:-4] + b"mine"})
    assert_refused(tiny_gpt2(), tmp_path, "model.safetensors, which no export wrote, or which has")
    write(tmp_path, original)  # as a copy of the folder has them, with other times
    edit_config(tmp_path, eos_token_id=5)
    assert_refused(tiny_decoder("llama"), tmp_path, "config.json, where no export set eos_token_id")
    (tmp_path / CONFIG).write_text(original[CONFIG].decode(), "utf-16", newline="\r\n")
    tiny_gpt2().save_pretrained(tmp_path)
    assert_holds(tmp_path, tiny_gpt2())


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: tiny_decoder("ernie4_5_moe"), "model.mtp_block.0.mlp.up_proj.weight"),
        (lambda: tiny_decoder("llama"), "model.layers.0.self_attn.q_proj.lora_A.weight"),
        (tiny_gpt2, "score.weight"),
    ],
)
def test_tensors_that_we_do_not_load_are_not_replaced(tmp_path, make, key):
    as_from_the_hub(make(), tmp_path, [key])
    assert_refused(make(), tmp_path, f"tensors that we do not load, such as {key}")


@pytest.mark.parametrize("says_so", [True, False], ids=["tied", "tied by default"])
def test_a_head_that_differs_from_its_tied_embedding_is_not_replaced(tmp_path, says_so):
    def with_head(offset):
        as_from_the_hub(tiny_gpt2(), tmp_path)
        arrays = load_file(tmp_path / WEIGHTS)
        head = {"lm_head.weight": arrays["transformer.wte.weight"] + offset}
        save_file(arrays | head, tmp_path / WEIGHTS)
        if not says_so:
            config = json.loads((tmp_path / CONFIG).read_text())
            del config["tie_word_embeddings"]
            (tmp_path / CONFIG).write_text(json.dumps(config))

    with_head(0)
    with_head(1)  # which exports over the head that is a mere copy
    for model in (tiny_gpt2(), tiny_gpt2(tie_word_embeddings=False)):
        assert_refused(model, tmp_path, "such as lm_head.weight")
    untied = GPT2LMHeadModel.from_pretrained(tmp_path, tie_word_embeddings=False)
    untied.save_pretrained(tmp_path)
    assert_holds(tmp_path, untied)


def test_a_model_without_a_head_does_not_replace_an_untied_one(tmp_path):
    as_from_the_hub(tiny_gpt2(tie_word_embeddings=False), tmp_path)
    assert_refused(GPT2Model.from_pretrained(tmp_path), tmp_path, "such as lm_head.weight")


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_a_model_in_the_hubs_cache_is_replaced_but_not_its_blobs(tmp_path, family):
    unlearnt = ["h.0.attn.bias", "h.0.attn.masked_bias"]
    unlearnt += ["model.layers.0.self_attn.rotary_emb.inv_freq"]
    model = tiny_gpt2() if family == "gpt2" else tiny_decoder(family)
    model.companions = FIRST
    as_from_the_hub(model, tmp_path / "blobs", unlearnt)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in (blobs := contents(tmp_path / "blobs")):
        (snapshot / name).symlink_to(f"../blobs/{name}")
    (model := tiny_decoder("qwen3", 1)).save_pretrained(snapshot)
    assert_holds(snapshot, model)
    assert contents(tmp_path / "blobs") == blobs and beside_the_model(snapshot) == FIRST


def test_an_export_that_has_its_record_in_the_weights(tmp_path):
    checksums = json.dumps({name: crc32(each) for name, each in FIRST.items()})
    as_from_the_hub(model_with(FIRST), tmp_path / "plain", companions=checksums)
    shutil.copytree(tmp_path / "plain", tmp_path / "edited")
    model_with(SECOND).save_pretrained(tmp_path / "plain")
    assert beside_the_model(tmp_path / "plain") == SECOND
    write(tmp_path / "edited", {"merges.txt": b"mine"})
    assert_refused(model_with(SECOND), tmp_path / "edited", "merges.txt")


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_exports_and_files_of_the_users(tmp_path, monkeypatch, seed):
    draw, folder = random.Random(seed), tmp_path
    small = {"num_hidden_layers": 1}
    models = [model_with(FIRST, **small), model_with(SECOND, "qwen3", **small)]
    models += [model_with({}, "mixtral", **small), tiny_gpt2(n_layer=1)]
    names = [*FIRST, TEMPLATE, "vocab.json", "notes.txt", CONFIG, WEIGHTS]
    users, last, exports = {}, None, 0
    for step in range(60):
        model, action = draw.choice(models), draw.random()
        if action < 0.2:
            users[name := draw.choice(names)] = b'{"mine": %d}' % step
            write(folder, {name: users[name]})
            last = None if name in (CONFIG, WEIGHTS) else last
        elif action < 0.4 and users:
            del users[name := draw.choice(sorted(users))]
            (folder / name).unlink()
        elif action < 0.5:
            model = model.to(dtype=draw.choice(["float32", "float64"]))
            last = None if last is model else last
        elif action < 0.55 and model.config.to_dict()["model_type"] in ("llama", "qwen3"):
            pm.upcycle(model, 2, 1)
            last = None if last is model else last
        else:
            monkeypatch.setattr(export, "FILE_BYTES", draw.choice([8000, 1 << 30]))
            before, theirs = contents(folder), users.keys() - {"notes.txt"}
            try:
                model.save_pretrained(folder)
            except FileExistsError:
                assert theirs and contents(folder) == before
                del users[name := draw.choice(sorted(theirs))]  # as the error advises
                (folder / name).unlink()
            else:
                last, exports, after = model, exports + 1, beside_the_model(folder)
                assert theirs or after == model.companions | users
                tokenizers = {each for name, each in after.items() if name != GENERATION}
                assert not {b"first", b"second"} <= tokenizers
            if last is not None:
                assert_holds(folder, last)
        assert users.items() <= contents(folder).items()
    assert exports > 5

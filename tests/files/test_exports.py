"""An export is complete, agrees with its config, and keeps what the user has put beside it."""

import json

import paddle
import pytest
from safetensors.numpy import load_file

import paddle_moe as pm
from paddle_moe.models import CausalLMConfig, GPT2Config, GPT2LMHeadModel
from support.decoders import load, tiny_decoder
from support.models import state_bits, tiny_gpt2

STOPS, POINTER = (
    b'{"eos_token_id": [2, 17]}',
    b"version https://git-lfs.github.com/spec/v1\noid x\n",
)
KINDS = {
    "decoder": (lambda seed=0: tiny_decoder("llama", seed), load),
    "GPT-2": (tiny_gpt2, GPT2LMHeadModel.from_pretrained),
}
each_kind = pytest.mark.parametrize(("make", "read"), KINDS.values(), ids=KINDS)


def small_files(folder):
    files = (
        each
        for each in folder.iterdir()
        if each.is_file() and each.name[0] != "." and "model." not in each.name
    )
    return {each.name: each.read_bytes() for each in files if each.name != "config.json"}


def put(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_bytes(content)


@each_kind
def test_the_generation_config_and_the_tokenizer_come_along(tmp_path, make, read):
    make().save_pretrained(source := tmp_path / "source")
    put(source, generation_config=STOPS, tokenizer=b"ours", vocab=b"words")
    model, brought = read(source), small_files(source)
    make(1).save_pretrained(target := tmp_path / "target")
    for folder in (target, source):
        model.save_pretrained(folder)
        assert small_files(folder) == brought
    make(2).save_pretrained(target)
    assert small_files(target) == {}


def test_another_models_files_go_and_the_users_own_stay(tmp_path):
    tiny_decoder("qwen3").save_pretrained(tmp_path)
    put(tmp_path, tokenizer=b"of the other", notes=b"mine")
    model = tiny_decoder("llama")
    model.save_pretrained(tmp_path)
    assert small_files(tmp_path) == {"notes.json": b"mine"}
    put(tmp_path, tokenizer=b"made for this one")
    model.companions = {"vocab.json": b"of its source", "generation_config.json": STOPS}
    for folder in (tmp_path, tmp_path / "new"):
        put(folder, tokenizer=b"made for this one", notes=b"mine")
        model.save_pretrained(folder)
        assert small_files(folder).keys() == {
            "notes.json",
            "tokenizer.json",
            "generation_config.json",
        }


@pytest.mark.stand_ins
@each_kind
def test_the_config_agrees_with_the_files_after_amp_decorate(tmp_path, make, read):
    model = paddle.amp.decorate(make(), level="O2", dtype="bfloat16", save_dtype="float32")
    model.save_pretrained(tmp_path)
    matrices = [
        each for each in load_file(tmp_path / "model.safetensors").values() if each.ndim > 1
    ]
    assert {each.dtype.name for each in matrices} == {
        json.loads((tmp_path / "config.json").read_text())["dtype"]
    }
    assert state_bits(read(tmp_path).state_dict()) == state_bits(model.state_dict())


@each_kind
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, make, read, name):
    make().save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read(tmp_path)


def test_sizes_that_would_build_for_ever():
    with pytest.raises(ValueError, match="n_layer is 1000000000. It must be 1024 or less"):
        GPT2Config(n_layer=10**9)
    with pytest.raises(ValueError, match="num_hidden_layers is 1000000000"):
        CausalLMConfig("llama", num_hidden_layers=10**9)
    with pytest.raises(ValueError, match="experts in all layers is 32000000"):
        CausalLMConfig("mixtral", num_local_experts=10**6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"tp": 2}, {"pp": 2}], ids=str)
def test_gpt2_loads_straight_into_its_shards(tmp_path, degrees):
    tiny_gpt2().save_pretrained(tmp_path)
    layout = pm.Layout(**degrees)
    model = GPT2LMHeadModel.from_pretrained(tmp_path, layout=layout)
    assert state_bits(model.state_dict()) == state_bits(
        pm.shard_model(tiny_gpt2(), layout).state_dict()
    )

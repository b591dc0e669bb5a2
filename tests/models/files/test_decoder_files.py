"""CausalLM's configs and weights, as they are read and written."""

import json
import os

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file, save_file

import paddle_moe as pm
from paddle_moe.files import tensor_files
from paddle_moe.models import CausalLM, CausalLMConfig
from paddle_moe.models.decoder.families import EMBEDDING
from paddle_moe.models.files import export, stored
from paddle_moe.models.files.loading import WeightFiles
from support.decoders import FAMILIES, LLAMA3, SIZES, load, tiny_decoder
from support.models import ids, state_bits
from support.ranks import on_every_rank
from support.tensors import bits, values

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    tiny_decoder("llama").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    arrays = load_file(folder / WEIGHTS)
    change(arrays)
    save_file(arrays, folder / WEIGHTS)


def files_in(folder):
    return sorted(set(os.listdir(folder)) - {".export.lock", ".export.json"})


def arrays_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def test_both_spellings_of_rope_and_of_the_experts():
    scaling = {name: value for name, value in LLAMA3.items() if name != "rope_theta"}
    oldest = {name.replace("rope_type", "type"): value for name, value in scaling.items()}
    expected = CausalLMConfig("mixtral", rope_parameters=LLAMA3, num_local_experts=3, dtype="x")
    for each in (scaling, oldest):
        older = {"rope_theta": 50, "rope_scaling": each, "num_experts": 3, "torch_dtype": "y"}
        assert CausalLMConfig("mixtral", **older) == expected
    plain = CausalLMConfig("qwen3", rope_theta=7, rope_scaling=None, sliding_window=4096)
    assert plain.rope_parameters == {"rope_type": "default", "rope_theta": 7}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_is_written_whole(family):
    config = CausalLMConfig.of_file(family, {"note": "größer", "auto_map": {"Auto": "code.Model"}})
    written = json.loads(json.dumps(config.to_dict()))
    assert CausalLMConfig(**written) == config and written["note"] == "größer"
    assert written.keys() > config.family.defaults.keys() and "auto_map" not in written


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"model_type": None}, "model_type is None"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_type .* is 'dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": "4"}}, "factor must be a number"),
        ({"rope_scaling": {"type": "yarn"}}, "Missing: factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta": 1}}, "Unsupported: beta"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": -1}}, "beta_fast is -1"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": "no"}}, "truncate must be"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "rope_theta": 1}}, "rope_theta is 1"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "Missing: factor"),
        ({"rope_scaling": LLAMA3 | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": None, "rope_parameters": {"rope_theta": 0}}, "rope_theta is 0"),
        ({"rope_scaling": "llama3"}, "rope_scaling must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"sliding_window": 9}, "sliding_window is 9, but this model_type has no"),
        ({"model_type": "mixtral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "mixtral", "num_experts": 4, "num_local_experts": 8}, "disagree"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok=9"),
        ({"model_type": "qwen3", "use_sliding_window": "false"}, "use_sliding_window must be"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types is 'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"model_type": "ernie4_5_moe", "moe_norm_min": 0.1}, "moe_norm_min"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 does not divide"),
        ({"head_dim": 3}, "head_dim is 3"),
        ({"hidden_size": "16"}, "hidden_size must be an integer"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"pad_token_id": 31}, "pad_token_id=31"),
        ({"num_hidden_layers": 10**9}, "must be 1024 or less"),
        ({"hidden_size": 10**8}, "Misshapen"),
        ({"hidden_size": 10**30}, "hidden_size"),
    ],
)
def test_configs_that_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {}, "No family with experts has the layers of a qwen2"),
        ("ernie4_5", {"use_bias": True}, "cannot have mlp_bias=True"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "only some layers"),
    ],
)
def test_what_no_config_with_experts_can_describe_is_not_upcycled(family, changes, message):
    with pytest.raises(ValueError, match=message):
        pm.upcycle(tiny_decoder(family, **changes), 2, 1)


def test_changes_and_options(folder):
    edit_config(folder, sliding_window=9)
    config = load(folder, sliding_window=None, rope_theta=9, attention_dropout=0.5).config
    assert (config.rope_parameters, config.attention_dropout) == (LLAMA3 | {"rope_theta": 9}, 0.5)
    edit_config(folder, sliding_window=None)
    assert load(folder, rope_scaling=None).config.rope_parameters["rope_theta"] == 50
    with pytest.raises(ValueError, match="'layuot' is neither an option nor a field"):
        load(folder, layuot=None)
    with pytest.raises(ValueError, match="'torch_dtype' is neither an option"):
        load(folder, torch_dtype="bfloat16")
    with pytest.raises(ValueError, match="no field 'num_expert'. Did you mean 'num_experts'"):
        CausalLMConfig("qwen3_moe", num_expert=4)
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        load(folder, dtype="int8")
    with pytest.warns(UserWarning, match="revision='v2' has no effect"):
        load(folder, revision="v2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    text = json.dumps(SIZES | {"model_type": "llama"}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert CausalLMConfig.from_json_file(tmp_path / "config.json") == CausalLMConfig(
        "llama", **SIZES
    )


@pytest.mark.parametrize("on_disk", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", paddle.float16, "float64"], ids=str)
def test_types_and_several_files(tmp_path, monkeypatch, on_disk, dtype):
    monkeypatch.setattr(export, "FILE_BYTES", 3000)
    monkeypatch.setattr(stored, "_VALUES_AT_A_TIME", 50)
    tiny_decoder("ernie4_5_moe").save_pretrained(tmp_path)
    for file in (files := list(tmp_path.glob("*.safetensors"))):
        arrays = {key: each.astype(on_disk) for key, each in load_file(file).items()}
        save_file(arrays | {f"model.mtp_block.{file.name}": np.ones(1)}, file)
    model = load(tmp_path, dtype=dtype)
    assert len(files) > 3 and not model.training and paddle.get_default_dtype() == "float32"
    wanted = tensor_files.dtype_of(paddle.empty([1], dtype))
    for name, each in tiny_decoder("ernie4_5_moe").state_dict().items():
        is_kept = "correction" in name or ("router" in name and wanted != np.float64)
        expected = each.numpy().astype(on_disk).astype("float32" if is_kept else wanted)
        got = tensor_files.to_array(model.state_dict()[name])
        assert got.dtype == expected.dtype and np.array_equal(got, expected), name


def test_the_files_have_transformers_names_and_axes(tmp_path):
    model = tiny_decoder("mixtral")
    model.save_pretrained(tmp_path)
    arrays, w1 = load_file(tmp_path / WEIGHTS), values(model.layers[1].mlp.experts.w1)
    assert np.array_equal(
        arrays["model.layers.1.block_sparse_moe.experts.2.w3.weight"], w1[2, :, 24:].T
    )
    assert files_in(tmp_path) == ["config.json", WEIGHTS]


def test_the_progress_bar_ends_at_all_weights(folder, capfd):
    CausalLM.from_pretrained(folder)
    assert "Loading: 100%" in capfd.readouterr().err
    load(folder)
    assert capfd.readouterr() == ("", "")


def test_tensors_that_do_not_fit_are_named(folder):
    def spoil(arrays):
        arrays["stray"] = arrays.pop("model.norm.weight")
        arrays["lm_head.weight"] = np.ones((31, 16), "int8")
        arrays["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, "f")

    edit_weights(folder, spoil)
    message = r"Missing: model.norm.weight. Unexpected: stray. Misshapen: lm_head.weight is int8"
    with pytest.raises(ValueError, match=message):
        load(folder)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match="model.safetensors is damaged"):
        load(folder)


def test_a_tied_head_that_is_in_the_files(folder):
    edit_config(folder, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="differs from the embedding.*tie_word_embeddings=False"):
        load(folder)
    head = load(folder, tie_word_embeddings=False).lm_head.weight
    edit_weights(folder, lambda arrays: arrays.update({EMBEDDING: arrays[stored.HEAD]}))
    assert bits(load(folder).embed_tokens.weight) == bits(head)
    edit_weights(folder, lambda arrays: arrays.pop(EMBEDDING))
    model = load(folder)
    assert model.lm_head.weight is model.embed_tokens.weight and bits(model.lm_head.weight) == bits(
        head
    )


@pytest.mark.parametrize("family", ["qwen3", "mixtral"], ids=["tied", "untied"])
def test_keys_without_the_prefix(tmp_path, family):
    (model := tiny_decoder(family)).save_pretrained(tmp_path)
    arrays = {key.removeprefix("model."): each for key, each in arrays_in(tmp_path).items()}
    save_file(arrays | {"rotary_emb.inv_freq": np.ones(2, "f")}, tmp_path / WEIGHTS)
    assert state_bits(load(tmp_path).state_dict()) == state_bits(model.state_dict())
    save_file(arrays | {EMBEDDING: arrays["embed_tokens.weight"] + 1}, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="Unexpected: embed_tokens.weight"):
        load(tmp_path)


def test_an_export_replaces_the_model_in_its_folder_and_nothing_else(folder, monkeypatch):
    mine = ["model-00001-of-00077.safetensors", "README.md"]
    for name in mine:
        (folder / name).write_text("mine")
    (folder / ".export-draft-of-a-killed-job").mkdir()
    for seed, size in enumerate([2000, 9000, 1 << 30]):
        monkeypatch.setattr(export, "FILE_BYTES", size)
        tiny_decoder("qwen3", seed).save_pretrained(folder)
        assert state_bits(load(folder).state_dict()) == state_bits(
            tiny_decoder("qwen3", seed).state_dict()
        )
    assert files_in(folder) == sorted(["config.json", WEIGHTS, *mine])


def test_an_export_that_fails_leaves_the_earlier_one(folder):
    before = {each.name: each.read_bytes() for each in folder.iterdir()}
    with pytest.raises(TypeError, match="not JSON serializable"):
        tiny_decoder("qwen3", use_cache={1}).save_pretrained(folder)
    assert {each.name: each.read_bytes() for each in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m.layers[0].mlp, "top_k", 1), "Changed: layers.0.mlp.top_k"),
        (
            lambda m: setattr(m.layers[0], "adapter", paddle.nn.Linear(2, 2)),
            "Unexpected: .*adapter",
        ),
        (lambda m: setattr(m.lm_head, "weight", m.embed_tokens.weight), "Changed: the tie"),
        (lambda m: setattr(m.norm, "epsilon", 0.5), "Changed: norm.epsilon"),
        (lambda m: m.config.rope_parameters.update(rope_theta=5), "Changed: rope_theta"),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_not_exported(tmp_path, change, message):
    change(model := tiny_decoder("mixtral"))
    with pytest.raises(ValueError, match=f"{message}.*save_checkpoint"):
        model.save_pretrained(tmp_path / "export")
    assert os.listdir(tmp_path) == []


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "degrees", [{"tp": 4}, {"tp": 2, "ep": 4, "expert_tp": 1}, {"ep": 2, "expert_tp": 2}], ids=str
)
def test_each_rank_reads_and_writes_only_a_part(shared_path, tmp_path, monkeypatch, degrees):
    layout, whole = pm.Layout(**degrees), tiny_decoder("ernie4_5_moe", use_bias=True)
    whole.save_pretrained(tmp_path)
    read, written, real_read, real_write = [], [], WeightFiles.read, tensor_files.write
    monkeypatch.setattr(stored, "_VALUES_AT_A_TIME", 200)
    monkeypatch.setattr(WeightFiles, "fingerprint", lambda _: 0)
    monkeypatch.setattr(WeightFiles, "read", lambda *a: read.append(real_read(*a)) or read[-1])
    monkeypatch.setattr(
        tensor_files, "write", lambda p, a, **k: written.append(a) or real_write(p, a, **k)
    )

    model = load(tmp_path, layout=layout)
    assert state_bits(model.state_dict()) == state_bits(pm.shard_model(whole, layout).state_dict())
    held = {id(each): stored.local_shard_of(each).shape for each in model.state_dict().values()}
    assert sum(each.size for each in read) == sum(map(np.prod, held.values()))

    model.save_pretrained(shared_path)
    got, expected = arrays_in(shared_path), arrays_in(tmp_path)
    assert (
        got.keys()
        == expected.keys()
        == json.loads((shared_path / INDEX).read_text())["weight_map"].keys()
    )
    assert all(np.array_equal(got[key], expected[key]) for key in got)
    own = sum(each.size for file in written for each in file.values())
    assert own < sum(on_every_rank(own)) / 2 and sum(on_every_rank(own)) == sum(
        e.size for e in got.values()
    )
    assert bits(load(shared_path)(ids()).logits) == bits(load(tmp_path)(ids()).logits)


@pytest.mark.ranks(2)
def test_what_goes_wrong_on_one_rank_is_raised_on_all(shared_path, tmp_path):
    layout = pm.Layout(tp=2)
    tiny_decoder("llama", seed=dist.get_rank()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Ranks 0 and 1 load different models"):
        load(tmp_path, layout=layout)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        load(tmp_path / "nowhere" if dist.get_rank() else tmp_path, layout=layout)
    model = pm.shard_model(tiny_decoder("llama"), layout)
    with pytest.raises(FileNotFoundError, match="not the folder that rank 0 writes to"):
        model.save_pretrained(shared_path / str(dist.get_rank()))
    assert dist.get_rank() or files_in(shared_path / "0") == []


@pytest.mark.ranks(2)
def test_ranks_that_each_have_a_whole_model_take_turns(shared_path):
    model = tiny_decoder("mixtral")
    for _ in range(5):
        model.save_pretrained(shared_path)
    dist.barrier()
    assert state_bits(load(shared_path).state_dict()) == state_bits(model.state_dict())

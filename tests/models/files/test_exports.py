"""An export is one model, is complete, and agrees with its config."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file

import paddle_moe as pm
from paddle_moe.models import CausalLMConfig, GPT2Config, GPT2LMHeadModel
from paddle_moe.models.files import export
from support.decoders import FAMILIES, load, tiny_decoder
from support.folders import beside_the_model, contents, write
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


@each_kind
def test_the_generation_config_and_the_tokenizer_come_along(tmp_path, make, read):
    make().save_pretrained(source := tmp_path / "source")
    write(source, {"generation_config.json": STOPS, "tokenizer.json": b"ours", "vocab.json": b"a"})
    model, brought = read(source), beside_the_model(source)
    make(1).save_pretrained(target := tmp_path / "target")
    for folder in (target, source):
        model.save_pretrained(folder)
        assert beside_the_model(folder) == brought
    make(2).save_pretrained(target)
    assert beside_the_model(target) == {}


OWN_TOKENIZER = {
    "tokenizer_config.json": json.dumps(
        {
            "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]},
            "fast_tokenizer_files": ["tokenizer.4.0.json"],
            "vocab_file": "../secret.txt",
            "merges_file": "/etc/passwd",
        }
    ).encode(),
    "tokenization_own.py": b"from .rules import split\nfrom . import (\n a,\n b,\n)\n"
    b"from ..secret import x\nFILES = {'vocab_file': 'words.bin', 'other': 'config.json'}\n",
    "rules.py": b"from .tables.latin import LETTERS\nfrom .tokenization_own import FILES\n",
    "tables/latin.py": b"from ..c import LETTERS\n",
    **dict.fromkeys(("a.py", "b.py", "c.py", "words.bin", "tokenizer.4.0.json"), b"0"),
    **dict.fromkeys(("qwen.tiktoken", "spiece.model", "vocab.txt", "tekken.json"), b"1"),
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


def with_own_tokenizer(folder):
    tiny_decoder("llama").save_pretrained(folder)
    write(
        folder, OWN_TOKENIZER | {"modeling_own.py": b"", "../secret.txt": b"", "../secret.py": b""}
    )
    return folder


def test_all_files_that_a_tokenizer_needs_come_along_and_go_again(tmp_path):
    load(with_own_tokenizer(tmp_path / "source")).save_pretrained(target := tmp_path / "a" / "b")
    assert beside_the_model(target) == OWN_TOKENIZER and os.listdir(target.parent) == ["b"]
    tiny_decoder("qwen3").save_pretrained(target)
    assert {e.name for e in target.glob("[!.]*")} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_config_that_was_edited_by_hand(tmp_path, encoding):
    text = '// mine\r\n{"auto_map": ["a/b--own.Own"], "a": "wo\u0308rter.bin", "b": "\\u00e4.bin",}'
    files = dict.fromkeys(("own.py", "wo\u0308rter.bin", "\u00e4.bin"), b"")
    files["tokenizer_config.json"] = text.encode(encoding)
    tiny_decoder("llama").save_pretrained(tmp_path)
    write(tmp_path, files)
    assert load(tmp_path).companions == files


def test_they_come_from_a_hub_too(tmp_path):
    files = contents(with_own_tokenizer(tmp_path / "source"))

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            answer = {"id": "a/b", "sha": "0" * 40, "siblings": [{"rfilename": n} for n in files]}
            if "/tree/" in self.path:
                answer = [
                    {"type": "file", "path": name, "size": len(each), "oid": sha1(each).hexdigest()}
                    for name, each in files.items()
                ]
            body = files.get(self.path.split("/", 5)[-1], json.dumps(answer).encode())
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    script = f"""
import contextlib, io, logging, huggingface_hub, paddle_moe as pm
for progress in (False, True):
    with contextlib.redirect_stderr(shown := io.StringIO()):
        logging.root.addHandler(logging.StreamHandler(shown))
        model = pm.models.CausalLM.from_pretrained("a/b", progress=progress)
    assert "Fetching" in shown.getvalue() if progress else not shown.getvalue(), shown.getvalue()
    assert not huggingface_hub.utils.are_progress_bars_disabled()
    assert not any(logging.getLogger(each).filters for each in ("httpx", "httpx2"))
model.save_pretrained({str(tmp_path / "export")!r})
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}
        hub |= {"HF_HUB_DISABLE_PROGRESS_BARS": "0", "TQDM_POSITION": "-1"}  # as on a terminal
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | hub, check=True, timeout=120
        )
        server.shutdown()
    assert beside_the_model(tmp_path / "export") == OWN_TOKENIZER
    assert not list(tmp_path.glob("models--*/**/modeling_own.py"))


@pytest.mark.transformers
def test_transformers_loads_an_exported_tokenizer_that_has_its_own_code(tmp_path):
    tiny_decoder("llama").save_pretrained(source := tmp_path / "source")
    code = b"from transformers import ByT5Tokenizer\nfrom .names import NAME\n"
    code += b"class Own(ByT5Tokenizer):\n    name = NAME\n"
    config = b'{"auto_map": {"AutoTokenizer": ["own.Own", null]}, "tokenizer_class": "Own"}'
    write(source, {"own.py": code, "names.py": b"NAME = 7", "tokenizer_config.json": config})
    load(source).save_pretrained(tmp_path / "export")
    script = "import transformers as t, sys\n"
    script += (
        "assert t.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True).name == 7"
    )
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", script, tmp_path / "export"]
    assert subprocess.run(command, env=environment, timeout=120).returncode == 0


@pytest.mark.fake_gpu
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


@pytest.mark.parametrize("size", [2**29, 2**63, 10**400, 10**5000], ids=int.bit_length)
@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_an_absurd_size_is_refused_by_name(family, size):
    make = partial(CausalLMConfig, family) if family else GPT2Config
    fields = make().to_dict() | ({} if family else {"n_inner": 1})
    names = [n for n, e in fields.items() if type(e) is int and not n.endswith("_token_id")]
    for name in set(names) - ({"max_position_embeddings"} if size == 2**29 else set()):
        with pytest.raises(ValueError, match=rf"{name} is .*It must be \d+ or less"):
            make(**{name: size})
    assert len(names) >= 6


def test_sizes_that_are_absurd_together():
    with pytest.raises(ValueError, match="n_embd times vocab_size is .* 34359738368 or less"):
        GPT2Config(n_embd=12 << 20)
    with pytest.raises(ValueError, match="hidden_size times num_attention_heads times head_dim"):
        CausalLMConfig("llama", hidden_size=1 << 19)
    with pytest.raises(ValueError, match="num_local_experts in all layers is 32000000"):
        CausalLMConfig("mixtral", num_local_experts=10**6)
    with pytest.raises(ValueError, match="rope_theta is too large"):
        CausalLMConfig("llama", rope_theta=10**400)


def on_both_back_ends(test):
    marks = [pytest.param("gloo"), pytest.param("nccl", marks=pytest.mark.fake_gpu)]
    return pytest.mark.ranks(2)(pytest.mark.parametrize("_back_end", marks)(test))


@on_both_back_ends
@pytest.mark.parametrize(
    ("degrees", "name"),
    [
        ({}, "layers.0.self_attn.q_proj.weight"),
        ({}, "layers.1.mlp.experts.w1"),
        ({"tp": 2}, "norm.weight"),
        ({"ep": 2}, "layers.1.mlp.correction.bias"),
        ({"pp": 2}, "embed_tokens.weight"),
    ],
    ids=str,
)
def test_replicas_that_differ_are_not_exported(shared_path, _back_end, degrees, name):
    model = pm.shard_model(tiny_decoder("ernie4_5_moe"), pm.Layout(**degrees))
    model.save_pretrained(shared_path)
    before = contents(shared_path)
    if dist.get_rank() == 1:
        (tensor := model.state_dict()[name]).set_value(tensor.flip(-1))
    with pytest.raises(ValueError, match=f"would keep only one. Differing: .*{name}"):
        model.save_pretrained(shared_path)
    assert contents(shared_path) == before


@on_both_back_ends
def test_every_rank_sees_a_complete_export_or_the_same_error(shared_path, monkeypatch, _back_end):
    model = pm.shard_model(tiny_decoder("llama"), pm.Layout())
    for size in [500, 9000] * 3:
        monkeypatch.setattr(export, "FILE_BYTES", size)
        model.save_pretrained(shared_path)
        found = {
            each.name: each.is_file() and not each.is_symlink() for each in shared_path.iterdir()
        }
        index = json.loads((shared_path / "model.safetensors.index.json").read_text())
        names = {*index["weight_map"].values(), "config.json", "model.safetensors.index.json"}
        assert all(found.values()) and found.keys() - {".export.lock", ".export.json"} == names
    dist.barrier()
    if dist.get_rank() == 0:
        (shared_path / "config.json").write_text('{"rate": 0.1}')
    with pytest.raises(FileExistsError, match="config.json, where no export set rate"):
        model.save_pretrained(shared_path)
    model = pm.shard_model(tiny_decoder("llama", rms_norm_eps=dist.get_rank() / 2), pm.Layout())
    with pytest.raises(ValueError, match="Differing: the config"):
        model.save_pretrained(shared_path / "new")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"tp": 2}, {"pp": 2}], ids=str)
def test_gpt2_loads_straight_into_its_shards(tmp_path, degrees):
    tiny_gpt2().save_pretrained(tmp_path)
    layout = pm.Layout(**degrees)
    model = GPT2LMHeadModel.from_pretrained(tmp_path, layout=layout)
    assert state_bits(model.state_dict()) == state_bits(
        pm.shard_model(tiny_gpt2(), layout).state_dict()
    )

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import tokenizers

import launch
import paddle_moe as pm
import train
import training
from corpus import Corpus, Vocabulary
from experiment import Experiment
from run_log import as_json, read_log
from support import ranks
from support.decoders import fields_of, load, tiny_decoder
from support.models import TINY
from support.tensors import values

STEPS = 8
LAYOUTS = ["", "--ep 2", "--ep 4", "--tp 2 --ep 2", "--tp 2 --ep 4 --expert-tp 1"]
LAYOUTS += ["--ep 2 --sharding 4"]


def arguments(folder, more="", text=None, **changes):
    """Routing is discrete: a token within rounding of two experts may go to either. So the text is
    fixed here, where the default one changes with Python, and has no such token."""
    folder.mkdir(exist_ok=True)
    config, own_text = (folder / f"{name}{dist.get_rank()}" for name in ("config", "text"))
    config.write_text(json.dumps(TINY | {"vocab_size": 256} | changes))
    own_text.write_text(" ".join(f"{n} squared is {n * n}." for n in range(500)))
    common = f"--config {config} --length 12 --steps {STEPS} --rate 0.01 --out {folder}"
    return f"{text or own_text} {common} {more}".split()


def trainer(folder, more="", **changes):
    return Experiment(train.parse(arguments(folder, more, **changes)))


def in_one_process(folder, more=""):
    script = [sys.executable, "-W", "error:::paddle_moe", train.__file__, *arguments(folder, more)]
    plain = {
        name: value
        for name, value in launch.environment().items()
        if not name.startswith("PADDLE_")
    }
    subprocess.run(script, check=True, capture_output=True, env=plain, timeout=120)
    return log_of(folder)


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_follows(records, expected):
    for got, want in zip(records, expected, strict=True):
        for name in ("step", "loss", "norm", "aux_loss"):
            assert got[name] == pytest.approx(want[name], rel=1e-4), (name, want["step"])
        np.testing.assert_allclose(got["expert_norms"], want["expert_norms"], 1e-3, 1e-6)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_every_layout_follows_the_one_process_run(shared_path):
    expected = ranks.on_every_rank(dist.get_rank() == 0 and in_one_process(shared_path / "alone"))[
        0
    ]
    assert max(record["norm"] for record in expected) > 1, "the clip must have work to do"
    for layout in LAYOUTS:
        job = trainer(shared_path, layout)
        assert_follows(list(job.run()), expected)
        assert pm.check_replicas(job.model, job.layout) == []


@pytest.mark.ranks(2)
def test_accumulating_follows_the_whole_batch(shared_path):
    whole, parts = (
        trainer(shared_path, f"--experts 0 {e}") for e in ("", "--accumulate 4 --sharding 2")
    )
    for got, want in zip(parts.run(), whole.run(), strict=True):
        assert (got["loss"], got["norm"]) == pytest.approx((want["loss"], want["norm"]), rel=1e-4)


@pytest.mark.ranks(4)
def test_resuming_follows_the_uninterrupted_run(shared_path):
    whole = trainer(shared_path, "--tp 2 --ep 2")
    records = []
    for record in whole.run():
        records.append(record)
        if whole.step == 4:
            saving = whole.save(shared_path / "checkpoint")
    saving.result()
    resumed = trainer(shared_path, "--ep 2")
    resumed.load(shared_path / "checkpoint")
    assert_follows(list(resumed.run()), records[4:])
    alone = ranks.on_every_rank(dist.get_rank() == 0 and in_one_process(shared_path, "--resume"))[0]
    assert_follows(alone, records[4:])


@pytest.mark.ranks(4)
def test_resuming_on_the_same_layout_is_exact_even_with_dropout(shared_path):
    whole, resumed = (
        trainer(shared_path, "--tp 2 --ep 2", resid_pdrop=0.1, attn_pdrop=0.1) for _ in range(2)
    )
    steps = whole.run()
    next(steps)
    whole.save(shared_path / "checkpoint")
    resumed.load(shared_path / "checkpoint")
    assert list(resumed.run()) == list(steps)


@pytest.mark.ranks(4)
def test_a_nan_on_one_rank_skips_one_step_on_all(shared_path):
    job = trainer(shared_path, "--tp 2 --ep 2")
    expert = job.model.transformer.h[0].mlp.experts.w1
    expert.register_hook(lambda g: g * np.nan if (dist.get_rank(), job.step) == (3, 2) else g)
    with pytest.warns(RuntimeWarning, match="step skipped"):
        seen = [(record, values(job.model.transformer.wpe.weight)) for record in job.run()]
    assert [record["skipped_steps"] for record, _ in seen] == [0, 0] + [1] * (STEPS - 2)
    assert np.array_equal(seen[1][1], seen[2][1]) and not np.array_equal(seen[2][1], seen[3][1])
    assert (
        seen[-1][0]["loss"] < seen[0][0]["loss"] and json.loads(as_json(seen[2][0]))["norm"] is None
    )


@pytest.mark.slow
def test_two_nodes(tmp_path):
    script, port = (
        [train.__file__, *arguments(tmp_path / "nodes", "--tp 2 --ep 2")],
        launch.free_port(),
    )
    logs = [tmp_path / f"logs{node}" for node in range(2)]
    launchers = [ranks.start(2, folder, script, port=port, nodes=2) for folder in logs]
    for code, text in [ranks.finish(*each) for each in zip(launchers, logs, strict=True)]:
        assert code == 0, text
    assert_follows(log_of(tmp_path / "nodes"), list(trainer(tmp_path).run()))
    assert (tmp_path / "nodes/chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.ranks(2)
def test_upcycled_distilgpt2_learns(shared_path):
    text = shared_path / f"text{dist.get_rank()}.txt"
    text.write_text("Paddles pull canoes across quiet purple lakes at dawn. " * 20)
    options = f"{text} --pretrained distilbert/distilgpt2 --experts 2 --ep 2"
    options += " --steps 6 --batch 2 --length 16 --rate 1e-3"
    job = Experiment(train.parse(options.split()))
    losses = [record["loss"] for record in job.run()]
    assert losses[-1] < losses[0] / 2 and job.sample(2).startswith("Paddles pull canoes")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (b"short", "too short: it has 5 tokens, and a sequence takes 12"),
        ("héllo wörld, héllo".encode("cp1252"), "not UTF-8"),
        ("hello world, hello".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_texts_that_will_not_do(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, text=tmp_path / "text")


def test_a_text_saved_on_windows(tmp_path):
    (tmp_path / "text").write_bytes("één\r\ntwee\r\n".encode("utf-8-sig"))
    assert bytes(Corpus(tmp_path / "text", Vocabulary(None)).tokens).decode() == "één\ntwee\n"


@pytest.mark.parametrize("piece", [3, 4, 7, 100])
def test_a_text_is_read_in_pieces_and_packed_by_its_documents(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("corpus.PIECE", piece)
    documents = ["one two three four\n\n", "unbroken-for-long\n\n\n\n", "a\nb\n\n", "the end"]
    (tmp_path / "text").write_text("".join(documents))
    vocabulary, seen = Vocabulary(None), []
    vocabulary.encode = lambda text, _: seen.append(len(text)) or list(text.encode())
    text = Corpus(tmp_path / "text", vocabulary)
    batch = text.batch(np.array([2]), len(text.tokens) - 2, packs=True)
    assert bytes(batch["input_ids"][0].tolist()).decode() == "".join(documents)[2:]
    documents[0] = documents[0][2:]
    assert batch["position_ids"][0].tolist() == [n for each in documents for n in range(len(each))]
    assert max(seen) <= 2 * piece


def test_the_held_out_loss_is_of_text_that_was_not_trained_on(tmp_path, capsys):
    (tmp_path / "text").write_text("ab" * 950 + "XY" * 50)
    train.main(train.parse(arguments(tmp_path, "--steps 30 --save-every 20", tmp_path / "text")))
    records = log_of(tmp_path)
    assert [each["step"] for each in records if "held_out_loss" in each] == [20, 30]
    assert records[-1]["loss"] < 3 < 5 < records[-1]["held_out_loss"]
    assert f"Held out: {records[-1]['held_out_loss']:.4f}" in capsys.readouterr().out


@pytest.mark.ranks(4)
@pytest.mark.fake_gpu
def test_a_packed_recomputed_pipeline_follows_the_plain_layout(shared_path):
    text = shared_path / f"documents{dist.get_rank()}"
    text.write_text("\n\n".join(f"{n}: {n * n}" for n in range(500)))
    common = "--accumulate 2 --steps 4"
    plain, staged, unpacked = (
        list(trainer(shared_path, f"{common} {more}", text=text).run())
        for more in ("--pack", "--pack --pp 2 --ep 2 --sharding 2 --recompute", "--steps 1")
    )
    assert_follows(staged, plain)
    assert staged[-1]["held_out_loss"] == pytest.approx(plain[-1]["held_out_loss"], rel=1e-4)
    assert unpacked[0]["loss"] != pytest.approx(plain[0]["loss"], rel=1e-4)


def test_a_log_that_an_editor_or_a_kill_has_touched(tmp_path):
    (log := tmp_path / "log.jsonl").write_text(
        '{"step": 1}\n\n{"step": 2}\n \n{"step": 3}\n{"ste', "utf-8-sig", newline="\r\n"
    )
    assert read_log(log, 2) == [{"step": 1}, {"step": 2}]
    log.write_text('{"step": 1}\nnotes\n')
    with pytest.raises(ValueError, match="Line 2 of .* is no record"):
        read_log(log, 2)


def test_the_loop_runs_alone_as_its_docstring_shows(tmp_path, monkeypatch, capsys):
    source = Path(training.__file__).read_text()
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"numpy", "paddle", "paddle_moe"}
    assert "argparse" not in imported

    def draw_batches(random):
        ids = paddle.to_tensor(random.integers(4, size=(2, 1)) + np.arange(8))
        return [{"input_ids": ids, "labels": ids}]

    monkeypatch.chdir(tmp_path)
    names = {"model": tiny_decoder("llama"), "layout": pm.Layout(), "draw_batches": draw_batches}
    exec(training.__doc__.split("\n\n")[1].replace("100", "20"), vars(training) | names)
    steps, losses, _ = np.loadtxt(capsys.readouterr().out.splitlines()).T
    assert steps.tolist() == list(range(1, 21)) and losses[-5:].mean() < losses[:5].mean()
    assert (tmp_path / "checkpoint/checkpoint.json").exists()


def assert_tensorboard_shows_the_log(folder):
    """It reads the events as TensorBoard's server does, and returns the names of the curves."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    events = reader.EventAccumulator(str(folder), size_guidance={reader.TENSORS: 0}).Reload()
    expected = {}
    for record in log_of(folder):
        figures = {
            "loss/train": record["loss"],
            "loss/held_out": record.get("held_out_loss"),
            "loss/aux": record.get("aux_loss"),
            "optimizer/learning_rate": record["learning_rate"],
            "optimizer/skipped_steps": record["skipped_steps"],
            "grad_norm/global": record["norm"],
            "clipping/coefficient": record["factor"],
            "clipping/max_norm": record["limit"],
        }
        figures |= {f"grad_norm/{label}": norm for label, norm in record["norms"].items()}
        for layer, counts in enumerate(record.get("tokens_per_expert", [])):
            loads = np.divide(counts, np.mean(counts))
            figures[f"expert_load_max_over_mean/layer_{layer}"] = loads.max()
            figures[f"expert_load_min_over_mean/layer_{layer}"] = loads.min()
        for tag, value in figures.items():
            if value is not None:
                expected.setdefault(tag, []).append((record["step"], np.float32(value)))
    assert expected == {
        tag: [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(tag)]
        for tag in events.Tags()[reader.TENSORS]
    }
    return set(expected)


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    def run(more):
        train.main(train.parse(arguments(tmp_path, f"--tensorboard --quiet {more}")))

    run("--steps 2")
    shutil.copytree(tmp_path / "checkpoint", tmp_path / "early")
    run("--steps 6 --resume")
    shutil.rmtree(tmp_path / "checkpoint")
    (tmp_path / "early").rename(tmp_path / "checkpoint")  # as if killed before the second save
    run("--steps 4 --resume --batch 4")
    tags = assert_tensorboard_shows_the_log(tmp_path)
    assert {"loss/held_out", "loss/aux", "grad_norm/expert"} < tags
    assert "expert_load_max_over_mean/layer_1" in tags
    rates = [record["learning_rate"] for record in log_of(tmp_path)]
    assert rates == pytest.approx([0.001, 0.0019, 0.0028, 0.0037])


@pytest.mark.filterwarnings("ignore:.*step skipped")
def test_tensorboard_leaves_out_what_is_not_finite(tmp_path, caplog):
    options = "--tensorboard --experts 0 --steps 3 --clip inf --rate 1e30"
    train.main(train.parse(arguments(tmp_path, options)))
    assert log_of(tmp_path)[-1]["norm"] is None and log_of(tmp_path)[-1]["skipped_steps"] == 2
    assert "clipping/max_norm" not in assert_tensorboard_shows_the_log(tmp_path)
    assert "NaN or Inf" not in caplog.text


@pytest.mark.ranks(2)
def test_only_rank_0_writes_events(shared_path):
    options = "--tensorboard --quiet --ep 2 --accumulate 2 --steps 3 --log-every 2"
    train.main(train.parse(arguments(shared_path, options)))
    dist.barrier()
    assert len(list(shared_path.glob("events.*"))) == 1
    assert "loss/aux" in assert_tensorboard_shows_the_log(shared_path)


def test_only_the_option_needs_tensorboardx(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    train.main(train.parse(arguments(tmp_path, "--experts 0 --steps 1")))
    assert not list(tmp_path.glob("events.*"))
    with pytest.raises(SystemExit):
        train.parse(["--tensorboard"])
    assert "pip install tensorboardX" in capsys.readouterr().err


def test_a_tokenizer_that_is_a_git_lfs_pointer(tmp_path):
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="tokenizer.json is a Git LFS pointer"):
        Vocabulary(tmp_path)


def test_a_resumed_export_replaces_another_model_whole(tmp_path):
    (other := tiny_decoder("qwen3")).companions = {"tokenizer.json": b"another's"}
    other.save_pretrained(export := tmp_path / "export")
    for more in ("--steps 1", f"--steps 2 --resume --export {export}"):
        train.main(decoder_arguments(tmp_path, "llama", f"--quiet {more}"))
    assert load(export).config.model_type == "mixtral" and load(export).companions == {}


def test_exact_and_adaptive(tmp_path):
    options = "--exact --adaptive SkipSpikes adagc zclip --clip inf --steps"
    for more in ("20", "30 --resume"):
        train.main(train.parse(arguments(tmp_path, f"{options} {more}")))
    records = log_of(tmp_path)
    assert [record["limit"] is None for record in records] == [True] * 25 + [False] * 5
    for record in records:
        assert np.linalg.norm(record["expert_norms"]) == pytest.approx(record["norms"]["expert"])
    assert np.shape(records[0]["expert_norms"]) == (2, 4) and (tmp_path / "chart.png").exists()


def test_a_finished_run_is_continued_and_never_overwritten(tmp_path):
    train.main(train.parse(arguments(tmp_path, "--experts 0")))
    with pytest.raises(FileExistsError, match="Add --resume"):
        train.main(train.parse(arguments(tmp_path)))
    train.main(train.parse(arguments(tmp_path, "--experts 0 --resume --steps 10")))
    assert [record["step"] for record in log_of(tmp_path)] == list(range(1, 11))


def decoder_arguments(folder, family, more):
    config = fields_of(family, vocab_size=256, model_type=family)
    given = arguments(folder, more)
    (folder / f"config{dist.get_rank()}").write_text(json.dumps(config))
    return train.parse(given)


@pytest.mark.parametrize("family", ["llama", "ernie4_5_moe"])
def test_a_decoder_is_trained_resumed_exported_and_taken_up_again(tmp_path, family):
    export, common = tmp_path / "export", "--z-loss 0.01 --log-every 3 --quiet"
    whole = list(Experiment(decoder_arguments(tmp_path, family, common)).run())
    for more in ("--steps 3", f"--resume --export {export}"):
        train.main(decoder_arguments(tmp_path, family, f"{common} {more}"))
    assert [each["loss"] for each in log_of(tmp_path)] == [whole[n]["loss"] for n in (2, 5, 7)]

    letters = tokenizers.models.BPE({chr(n): n for n in range(256)}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    tokenizer.enable_truncation(5)  # which is for single inputs, and must not cut the text
    tokenizer.save(str(export / "tokenizer.json"))
    again = f"{tmp_path}/text0 --pretrained {export} --quiet --length 12 --out {tmp_path}/again"
    job = Experiment(train.parse(again.split()))
    assert job.model.config.num_experts == 4 and next(job.run())["loss"] < whole[2]["loss"]
    assert all(each.any() for each in job.model.buffers())
    with pytest.raises(ValueError, match="has 4 experts already"):
        Experiment(train.parse([*again.split(), "--experts", "8"]))


def test_what_cannot_be_exported_is_refused_before_the_training(tmp_path):
    with pytest.raises(ValueError, match="no GPT-2 with experts"):
        trainer(tmp_path, f"--export {tmp_path}/export")
    for taken in (tmp_path, tmp_path / "text0"):
        with pytest.raises(FileExistsError, match="Choose a new folder for --export"):
            train.main(decoder_arguments(tmp_path, "llama", f"--export {taken}"))


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.ranks(2)
def test_smollm2_as_the_docs_take_it_through_the_example(shared_path, monkeypatch):
    page = (Path(train.__file__).parents[1] / "docs/fine-tuning.md").read_text()
    [command] = re.findall(r"launch.py 2 examples/train.py book.txt (.*)", page.replace("\\\n", ""))
    monkeypatch.chdir(shared_path)
    text = Path(f"text{dist.get_rank()}")
    text.write_text("Paddles pull canoes across quiet purple lakes at dawn. " * 20)
    options = train.parse(f"{text} {command} --steps 2 --batch 2 --length 16".split())
    job = Experiment(options)
    first, second = (record["loss"] for record in job.run())
    job.model.save_pretrained(options.export)
    config = json.loads((options.export / "config.json").read_text())
    assert second < first and config["architectures"] == ["MixtralForCausalLM"]
    assert dist.get_rank() or (options.export / "tokenizer.json").exists()


@pytest.mark.ranks(2)
@pytest.mark.fake_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.filterwarnings("ignore:.*step skipped")
def test_half_types_train_and_resume(shared_path, dtype, family):
    fields = {} if family == "gpt2" else fields_of(family, vocab_size=256, model_type=family)

    def made():
        options = train.parse(arguments(shared_path, f"--dtype {dtype} --ep 2 --sharding 2"))
        if fields:
            options.config.write_text(json.dumps(fields))
        return Experiment(options)

    first = made()
    first.scaler.set_init_loss_scaling(2.0**21)  # which overflows
    records = []
    for record in first.run():
        records.append(record)
        if first.step == STEPS - 2:
            first.save(shared_path / "saved")
    assert (records[-1]["skipped_steps"] > 0) == (dtype == "float16")
    assert records[-1]["loss"] < records[0]["loss"]
    assert {each.dtype for each in first.model.parameters()} == {getattr(paddle, dtype)}
    second = made()
    second.load(shared_path / "saved")
    assert list(second.run()) == records[-2:]


def test_a_half_type_that_paddle_cannot_run_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot multiply bfloat16 matrices on cpu"):
        trainer(tmp_path, "--dtype bfloat16")


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.ranks(2, "hub")
@pytest.mark.fake_gpu
@pytest.mark.parametrize(
    "more",
    ["", "--optimizer muon --compact-state --rate 1e-3"],
    ids=["adamw", "muon"],
)
def test_an_upcycled_smollm2_learns_in_bfloat16(shared_path, monkeypatch, more):
    """On Python's help topics. The loss is taken on the same tokens before and after."""
    if kind := {"avx512": "7", "avx2": "5"}.get(pm.ops.get_vector_path()):
        monkeypatch.setenv("MKL_DEBUG_CPU_TYPE", kind)  # or it takes minutes on AMD's processors
    given = (
        "--pretrained HuggingFaceTB/SmolLM2-135M-Instruct --dtype bfloat16 --experts 2 --top-k 1"
    )
    given += (
        f" --ep 2 --sharding 2 --steps 6 --batch 2 --rate 3e-4 --quiet --out {shared_path} {more}"
    )
    job = Experiment(train.parse(given.split()))
    ids = paddle.to_tensor(job.corpus.tokens[:256].reshape(2, 128).astype("int64"))

    @paddle.no_grad()
    def loss():
        return job.model(ids, labels=ids, return_logits=False).loss.item()

    before, records = loss(), list(job.run())
    assert loss() < before - 0.1 and records[-1]["skipped_steps"] == 0

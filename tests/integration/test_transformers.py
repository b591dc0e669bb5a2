"""CausalLM against transformers in float64, on tiny random models that transformers has saved."""

import copy
import functools
import json
import shutil

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.models import CausalLMConfig
from paddle_moe.models.decoder.families import FAMILIES as TABLE
from support.decoders import (
    EVERY_FAMILY,
    GRANITE_1B,
    GRANITE_SENTENCE,
    fields_of,
    forward,
    load,
    norm_of,
    padded_batch,
    plain_batch,
)
from support.models import ids, randomise, tiny_gpt2
from support.ranks import on_every_rank
from support.tensors import values

pytestmark = pytest.mark.transformers
ON_FOUR = {
    "tp 2": {"tp": 2},
    "tp 4": {"tp": 4},
    "ep 4": {"ep": 4},
    "tp 2, ep 2": {"tp": 2, "ep": 2},
}
LAYOUTS = [pytest.param({}, id="alone")]
LAYOUTS += [
    pytest.param(each, id=name, marks=pytest.mark.ranks(4)) for name, each in ON_FOUR.items()
]
OPTIONS = {"experts_implementation": "eager"}  # the only one for float64


def theirs(family, **changes):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(fields_of(family, **changes))
    )
    model = transformers.AutoModelForCausalLM.from_config(config, **OPTIONS)
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        torch.nn.init.normal_(each, float("norm" in name), 0.1 if "correction" in name else 0.3)
    return model.eval()


def reloaded(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, **OPTIONS
    )
    assert not any(report.values()), report
    return model


def results_of(model, batch):
    """Logits, loss and gradient norm."""
    import torch

    model = copy.deepcopy(model).double()
    output = model(**{name: torch.tensor(each.numpy()) for name, each in batch.items()})
    output.loss.backward()
    squares = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
    return output.logits.detach().numpy(), output.loss.item(), squares.sqrt().item()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder, model = tmp_path_factory.mktemp(family), theirs(family)
        model.save_pretrained(folder, max_shard_size="8KB")
        return folder, model

    return save


def assert_agrees(model, expected, batch, layout):
    logits, loss, norm = results_of(expected, batch)
    model.clear_gradients()
    output = forward(model, batch, layout)
    output.loss.backward()
    losses = on_every_rank(output.loss.item()) if layout.world_size > 1 else output.loss.item()
    assert (np.mean(losses), norm_of(model, layout)) == pytest.approx((loss, norm), rel=2e-6)
    own = np.split(logits, layout.dp)[layout.dp_rank]
    np.testing.assert_allclose(values(output.logits), own, atol=3e-5)


@pytest.mark.parametrize("degrees", LAYOUTS)
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_logits_loss_and_norm(saved, family, degrees):
    (folder, expected), layout = saved(family), pm.Layout(**degrees)
    model = load(folder, layout=layout if degrees else None)
    for batch in (plain_batch(), padded_batch()):
        assert_agrees(model, expected, batch, layout)


@pytest.mark.parametrize("degrees", [LAYOUTS[0], LAYOUTS[2]])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 24}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 4, "tie_word_embeddings": False}),
        ("qwen3_moe", {"norm_topk_prob": True, "num_hidden_layers": 4, "decoder_sparse_step": 2}),
        ("llama", {"original_max_position_embeddings": 8}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("ernie4_5", {"use_bias": True, "tie_word_embeddings": False}),
        ("granite", {"mlp_bias": True}),
        ("ernie4_5_moe", {"use_bias": True, "moe_layer_start_index": 0, "moe_layer_end_index": 0}),
        (
            "ernie4_5_moe",
            {"moe_num_shared_experts": 0, "num_hidden_layers": 3, "moe_layer_interval": 3},
        ),
    ],
)
def test_other_fields(tmp_path, family, changes, degrees):
    expected, layout = theirs(family, **changes), pm.Layout(**degrees)
    expected.save_pretrained(tmp_path)
    assert_agrees(load(tmp_path, layout=layout), expected, padded_batch(), layout)


@pytest.mark.parametrize("degrees", [LAYOUTS[0], *LAYOUTS[2:]])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_export_of_a_trained_model(saved, shared_path, family, degrees):
    """The dense ones are upcycled first, where they can be."""
    (folder, start), layout = saved(family), pm.Layout(**degrees)
    model = load(folder, layout=layout)
    if TABLE[family].upcycles_to:
        pm.upcycle(model, 4, 2, every=2 if family == "qwen3" else 1)
    before = values(forward(model, plain_batch(), layout).logits)
    own = np.split(results_of(start, plain_batch())[0], layout.dp)[layout.dp_rank]
    np.testing.assert_allclose(before, own, atol=3e-5)

    clip = pm.ClipGradByGlobalNorm(1.0, layout=layout)
    adamw = pm.optimizer.AdamW(0.03, parameters=pm.create_param_groups(model, 0.1), grad_clip=clip)
    optimizer = pm.optimizer.DistributedOptimizer(adamw, layout)
    output = forward(model, plain_batch(), layout)
    (output.loss + output.get("aux_loss", 0)).backward()
    optimizer.step()
    model.update_balance(0.1)
    model.save_pretrained(shared_path)

    with paddle.no_grad():
        after = values(forward(model, plain_batch(), layout).logits)
    exported = reloaded(shared_path)
    own = np.split(results_of(exported, plain_batch())[0], layout.dp)[layout.dp_rank]
    np.testing.assert_allclose(after, own, atol=3e-5)
    assert np.abs(after - before).max() > 0.1
    assert exported.config.model_type == (TABLE[family].upcycles_to or family)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_dense_or_half_model_comes_back_bit_for_bit(tmp_path, family):
    import torch

    start = theirs(family).to(torch.bfloat16)
    start.save_pretrained(tmp_path / "start", max_shard_size="4KB")
    load(tmp_path / "start", dtype="bfloat16").save_pretrained(tmp_path / "back")
    back = reloaded(tmp_path / "back").state_dict()
    assert all(torch.equal(each.float(), back[name]) for name, each in start.state_dict().items())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_defaults_are_those_of_transformers(family):
    import transformers

    expected, ours = transformers.AutoConfig.for_model(family), CausalLMConfig(family)
    for name, value in TABLE[family].defaults.items():
        assert value is None or value == getattr(expected, name) or name.endswith("end_index"), name
    assert ours.rope_parameters == expected.rope_parameters
    assert set(ours.sliding_windows()) == {getattr(expected, "sliding_window", None)}
    again = transformers.AutoConfig.for_model(**json.loads(json.dumps(ours.to_dict())))
    differing = {k for k, v in expected.to_dict().items() if again.to_dict()[k] != v}
    assert differing <= {"head_dim"} and again.head_dim == ours.head_dim


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 2}
MIXED = ["sliding_attention", "full_attention"]
ROPE = {"rope_theta": 30.0, "head_dim": 16, "max_position_embeddings": 256}
SCALINGS = [
    {"type": "linear", "factor": 4},
    {"rope_type": "linear", "factor": 2.5, "original_max_position_embeddings": 8},
    YARN,
    {"type": "yarn", "factor": 4.0, "finetuned": True},
    YARN | {"factor": None, "beta_fast": None, "attention_factor": None, "mscale": 2.0},
    YARN | {"factor": 0.5},
    YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8},
    YARN | {"beta_fast": 2, "beta_slow": 2, "truncate": False, "mscale_all_dim": 0},
    YARN | {"beta_fast": 6, "beta_slow": 1e-3, "mscale": 1.5, "mscale_all_dim": 0.7},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 4.0, "high_freq_factor": 16.0},
]


@pytest.mark.parametrize("degrees", LAYOUTS[:2])
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *(("qwen2", ROPE | {"rope_scaling": each}) for each in SCALINGS),
        ("qwen3_moe", ROPE | {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
        ("ernie4_5", ROPE | {"rope_parameters": YARN}),
        ("mixtral", {"sliding_window": 4, "max_position_embeddings": 4}),
        ("mixtral", {"sliding_window": 1, "use_sliding_window": False}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 9}),
        ("mistral", {"sliding_window": 8}),
        ("mistral", {"layer_types": MIXED, "head_dim": 4}),
        ("llama", {"sliding_window": 40, "max_position_embeddings": 40}),
        ("llama", SLIDING | {"use_sliding_window": False}),
        ("qwen2", SLIDING),
        ("qwen2", SLIDING | {"max_window_layers": 1}),
        ("qwen2", SLIDING | {"max_window_layers": 0, "use_sliding_window": False}),
        ("qwen3", SLIDING | {"layer_types": MIXED}),
        ("qwen3_moe", SLIDING | {"max_window_layers": 2}),
    ],
)
def test_rope_and_windows_as_a_config_file_spells_them(
    tmp_path, shared_path, family, fields, degrees
):
    fields = fields_of(family, model_type=family, **fields)
    sizes = {name: fields[name] for name in fields.keys() & {"head_dim"}}
    theirs(family, **sizes).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    expected, layout = reloaded(tmp_path), pm.Layout(**degrees)
    model = load(tmp_path, layout=layout)
    for batch in (plain_batch(), padded_batch()):
        assert_agrees(model, expected, batch, layout)
    model.save_pretrained(shared_path)
    assert_agrees(model, reloaded(shared_path), plain_batch(), layout)


@pytest.mark.parametrize("degrees", LAYOUTS[:2])
@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "ernie4_5_moe"])
def test_a_tied_model_that_was_saved_without_its_head(saved, tmp_path, family, degrees):
    (_, expected), layout = saved(family), pm.Layout(**degrees)
    expected.model.save_pretrained(tmp_path)
    assert b'"embed_tokens.weight' in (tmp_path / "model.safetensors").read_bytes()
    assert_agrees(load(tmp_path, layout=layout), expected, plain_batch(), layout)


@pytest.mark.parametrize("degrees", LAYOUTS[:2])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_larger_vocabulary(saved, shared_path, family, degrees):
    (folder, expected), layout = saved(family), pm.Layout(**degrees)
    model, expected = load(folder, layout=layout), copy.deepcopy(expected)
    model.resize_token_embeddings(33, pad_to_multiple_of=5)
    expected.resize_token_embeddings(33, pad_to_multiple_of=5)
    for table in (expected.get_input_embeddings(), expected.get_output_embeddings()):
        new, mean = table.weight.data[31:], table.weight.data[:31].mean(0)
        assert (new - mean).abs().max() < 1e-4  # transformers adds a little noise
        new[:] = mean
    batch = {name: each + 4 for name, each in plain_batch().items()}
    assert_agrees(model, expected, batch, layout)
    model.save_pretrained(shared_path)
    assert_agrees(model, reloaded(shared_path), batch, layout)


def test_the_benchmark_runs_beside_their_block(capsys):
    import moe_layer

    moe_layer.main(["--tokens", "8", "--rounds", "1", "--no-memory"])
    assert capsys.readouterr().out.count("| transformers, ") == 2
    moe_layer.main(["--shapes", "tiny", "--rounds", "1"])
    assert "| tiny | torch._grouped_mm |" in capsys.readouterr().out


def test_the_benchmarks_grouped_mm_computes_our_experts():
    import torch

    import moe_layer

    experts = randomise(pm.MoELayer(8, 8, 3, gated=True, activation="silu", bias=False)).experts
    x, weights, chosen = (
        paddle.randn([2, 8]),
        paddle.rand([2, 2]),
        paddle.to_tensor([[2, 0], [0, 1]]),
    )
    given = (x, experts.w1.transpose([0, 2, 1]), experts.w2.transpose([0, 2, 1]), chosen, weights)
    theirs = moe_layer.grouped_mm(*(torch.tensor(each.numpy()) for each in given))
    np.testing.assert_allclose(theirs, experts(x, weights, chosen).numpy(), atol=1e-5)


@pytest.mark.parametrize("family", [*EVERY_FAMILY, "gpt2"])
def test_packed_logits(saved, tmp_path, family):
    """transformers keeps documents apart by their positions, if it has no mask and no cache."""
    import torch
    import transformers

    if family == "gpt2":
        (model := tiny_gpt2()).save_pretrained(tmp_path)
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        model, expected = load(saved(family)[0]), saved(family)[1]
    positions, row = [[0, 1, 2, 3, 0, 1, 2, 0, 1], [0, 0, 1, 2, 3, 4, 0, 1, 2]], ids(batch=2)
    wanted = expected(
        torch.tensor(row.numpy()), position_ids=torch.tensor(positions), use_cache=False
    )
    numbers = (paddle.to_tensor(positions) == 0).astype("int64").cumsum(1)
    for output in (model(row, position_ids=paddle.to_tensor(positions)), model(row, numbers)):
        np.testing.assert_allclose(values(output.logits), wanted.logits.detach(), atol=3e-5)


@pytest.mark.pretrained
def test_the_export_of_the_real_granite(tmp_path):
    import torch

    load(GRANITE_1B, dtype="bfloat16").save_pretrained(tmp_path)
    sentence = torch.tensor([GRANITE_SENTENCE])
    with torch.no_grad():
        loss = reloaded(tmp_path)(sentence, labels=sentence).loss.item()
    shutil.rmtree(tmp_path)
    assert loss == pytest.approx(3.61401, rel=1e-5)


@pytest.mark.parametrize("degrees", [LAYOUTS[0], LAYOUTS[4]])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "ernie4_5_moe"])
def test_stacked_experts(saved, tmp_path, family, degrees):
    (_, expected), layout = saved(family), pm.Layout(**degrees)
    expected.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_agrees(load(tmp_path, layout=layout), expected, plain_batch(), layout)

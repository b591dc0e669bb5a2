"""CausalLM's maths and layouts. tests/integration/test_transformers.py holds it to transformers."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_moe as pm
from paddle_moe.models import CausalLM, CausalLMConfig
from support.decoders import (
    FAMILIES,
    GRANITE_1B,
    GRANITE_SENTENCE,
    fields_of,
    forward,
    load,
    norm_of,
    padded_batch,
    plain_batch,
    tiny_decoder,
)
from support.models import assert_close, ids, own_slice, state_bits, whole_gradients
from support.ranks import init_fleet, on_every_rank
from support.tensors import bits, values

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = [49, 1123, 42126, 1923, 805, 7367, 28, 913, 28, 5420, 284, 253]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("tp", [1, pytest.param(3, marks=pytest.mark.ranks(3))])
def test_smollm2_has_the_known_loss_and_norm(tp):
    """The figures are transformers', in float64."""
    layout, batch = pm.Layout(tp=tp), paddle.to_tensor([SENTENCE])
    model = load(SMOL, layout=layout if tp > 1 else None, revision="main")
    loss = model(batch, labels=batch).loss
    loss.backward()
    assert (loss.item(), norm_of(model, layout)) == pytest.approx((4.79622, 27.1853), rel=1e-5)
    assert sum(int(each.size) for each in model.parameters()) < 134_515_008 / tp * 1.001


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("ep", [1, pytest.param(2, marks=pytest.mark.ranks(2, "hub"))])
@pytest.mark.xdist_group("2-hub-False")  # one at a time, for the memory
def test_granite_has_the_known_loss_and_norm(ep):
    """The figures are transformers', in float32."""
    layout, batch = pm.Layout(ep=ep), paddle.to_tensor([GRANITE_SENTENCE])
    model = load(GRANITE_1B, layout=layout)
    loss = model.forward_backward([{"input_ids": batch, "labels": batch}]).loss
    assert (loss.item(), norm_of(model, layout)) == pytest.approx((3.61401, 168.156), rel=2e-5)


@pytest.mark.slow
@pytest.mark.pretrained
def test_what_the_hub_does_not_have_or_we_do_not_read():
    with pytest.raises(OSError, match="did not give it at revision 'no-such-branch'"):
        load(SMOL, revision="no-such-branch")
    with pytest.raises(ValueError, match="model_type is 'gpt2'"):
        load("distilbert/distilgpt2")


def gradients_of(model):
    return {name: each.grad for name, each in model.state_dict().items() if "bias" not in name}


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("family", "degrees"),
    [("qwen3", {"tp": 4}), ("ernie4_5_moe", {"tp": 2, "ep": 4, "expert_tp": 1})],
    ids=str,
)
def test_every_gradient_is_that_of_one_process(family, degrees):
    layout, whole = pm.Layout(**degrees), tiny_decoder(family)
    whole(**padded_batch()).loss.backward()
    model = pm.shard_model(tiny_decoder(family), layout)
    forward(model, padded_batch(), layout).loss.backward()
    expected = np.sqrt(sum((values(each.grad) ** 2).sum() for each in whole.parameters()))
    assert norm_of(model, layout) == pytest.approx(expected, rel=1e-6)
    got = whole_gradients(model, layout)
    assert_close({name: got[name] for name in gradients_of(whole)}, gradients_of(whole))


def trained(model, optimizer, layout, steps, wrapper=None):
    """With two micro-batches a step."""
    for step in steps:
        for micro in (0, 1):
            batch = ids(2 * step + micro)
            batch = batch if layout is None else own_slice(batch, layout)
            output = (wrapper or model)(batch, labels=batch)
            (output.loss if output.aux_loss is None else output.loss + output.aux_loss).backward()
        optimizer.step()
        optimizer.clear_grad()
        model.update_balance(0.01)
    return model.state_dict() if layout is None else pm.gather_state_dict(model, layout)


def stock(model):
    return paddle.optimizer.AdamW(
        0.01,
        epsilon=1e-3,
        parameters=model.parameters(),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1),
    )


def ours(model, layout):
    clip = pm.ClipGradByGlobalNorm(1, layout=layout, verify=True)
    return pm.optimizer.AdamW(0.01, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", ["qwen3_moe", "ernie4_5_moe"])
def test_training_resumes_on_another_layout(shared_path, family):
    whole = tiny_decoder(family)
    expected = trained(whole, stock(whole), None, range(3))
    for step, degrees in enumerate([{"tp": 4}, {"ep": 2, "sharding": 4}, {"tp": 2, "ep": 2}]):
        layout = pm.Layout(**degrees)
        model = pm.shard_model(tiny_decoder(family, seed=step), layout)
        optimizer = pm.optimizer.DistributedOptimizer(ours(model, layout), layout)
        if step:
            pm.load_checkpoint(shared_path, model, optimizer)
        got = trained(model, optimizer, layout, [step])
        pm.save_checkpoint(shared_path, model, optimizer)
        assert pm.check_replicas(model, layout) == []
    assert_close(got, expected)


@pytest.mark.ranks(2)
def test_copied_heads_and_their_norms_need_no_sync_gradients():
    layout, whole = pm.Layout(tp=2), tiny_decoder("qwen3", num_key_value_heads=1)
    model = pm.shard_model(copy.deepcopy(whole), layout)
    got = trained(model, ours(model, layout), layout, range(2))
    assert_close(got, trained(whole, stock(whole), None, range(2)))


@pytest.mark.ranks(4, "fleet")
@pytest.mark.parametrize("degrees", [{"dp_degree": 4}, {"dp_degree": 2, "mp_degree": 2}], ids=str)
def test_under_fleet(degrees):
    layout, whole = init_fleet(**degrees), tiny_decoder("ernie4_5_moe")
    model = pm.shard_model(copy.deepcopy(whole), layout)
    optimizer = fleet.distributed_optimizer(ours(model, layout))
    got = trained(model, optimizer, layout, range(2), fleet.distributed_model(model))
    assert_close(got, trained(whole, stock(whole), None, range(2)))


@pytest.mark.ranks(2)
def test_attention_dropout_keeps_the_replicas_together():
    layout = pm.Layout(tp=2)
    paddle.seed(dist.get_rank())
    model = pm.shard_model(tiny_decoder("qwen3", attention_dropout=0.3), layout)
    losses = [model(ids(), labels=ids()).loss for _ in range(2)]
    losses[0].backward()
    ours(model, layout).step()
    assert losses[0].item() != losses[1].item() and pm.check_replicas(model, layout) == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("degrees", [{"tp": 2}, {"ep": 2}], ids=str)
def test_a_second_backward_is_refused(degrees):
    layout = pm.Layout(**degrees)
    model = pm.shard_model(tiny_decoder("mixtral"), layout)
    loss, weight = forward(model, plain_batch(), layout).loss, model.embed_tokens.weight
    [expected] = paddle.grad(loss, [weight], retain_graph=True)
    loss.backward(retain_graph=True)
    assert bits(weight.grad) == bits(expected)
    with pytest.raises(OSError, match="cannot go through it twice"):  # as Paddle passes it on
        loss.backward()


@pytest.mark.ranks(2)
def test_layouts_that_do_not_fit_are_refused(shared_path):
    changes = {"num_attention_heads": 3, "num_key_value_heads": 1, "num_local_experts": 3}
    changes |= {"num_hidden_layers": 1}
    pm.shard_model(tiny_decoder("mixtral", head_dim=4, **changes), pm.Layout()).save_pretrained(
        shared_path
    )
    for degrees, message in [
        ({"tp": 2}, "tp=2 does not divide num_attention_heads=3. Use tp=1 or 3."),
        ({"ep": 2}, "ep=2 does not divide num_experts=3"),
        ({"pp": 2}, "pp=2 is more than the model's 1 layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(shared_path, layout=pm.Layout(**degrees))


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_and_later_tokens_are_not_seen(family):
    model, plain = tiny_decoder(family), ids(batch=1)
    padded = paddle.concat([paddle.zeros([1, 5], "int64"), plain[:, :7]], axis=1)
    mask = (paddle.arange(12) >= 5).astype("int64").unsqueeze(0)
    got = model(padded, mask, position_ids=(mask.cumsum(1) - 1).clip(0))
    np.testing.assert_allclose(
        values(got.logits)[:, 5:], values(model(plain).logits)[:, :7], atol=1e-5
    )
    if model.config.num_experts:
        assert set(got.tokens_per_expert.sum(1).tolist()) == {7 * model.config.num_experts_per_tok}


def test_the_padding_token_is_read_but_not_trained():
    model, batch = tiny_decoder("llama"), paddle.to_tensor([[7, 8, 9]])
    output = model(batch, labels=batch)
    output.loss.backward()
    assert np.flatnonzero(abs(values(model.embed_tokens.weight.grad)).sum(1) > 1e-20).tolist() == [
        8
    ]
    assert bits(output.logits) == bits(tiny_decoder("llama", pad_token_id=None)(batch).logits)


def test_a_new_model_starts_as_its_config_says():
    fields = fields_of("mixtral", initializer_range=0.5, hidden_size=64)
    model = CausalLM(CausalLMConfig("mixtral", **fields), z_loss=True)
    for name, each in model.named_parameters():
        assert values(each).std() == pytest.approx(0 if "norm" in name else 0.5, rel=0.2), name
    output = model(ids())
    layers = [block.mlp.z_loss.item() for block in model.layers]
    assert output.z_loss.item() == pytest.approx(np.mean(layers))
    assert tiny_decoder("mixtral")(ids()).z_loss is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": [[31]]}, ValueError, "ids hold 31"),
        ({"input_ids": [[1, 2]], "labels": [[1, 40]]}, ValueError, "labels hold 40"),
        ({"input_ids": [1]}, ValueError, "input_ids has the shape"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, ValueError, "attention_mask has"),
        ({"input_ids": [[1]], "position_ids": [[0.5]]}, TypeError, "position_ids has dtype"),
    ],
)
def test_bad_batches(arguments, error, message):
    with pytest.raises(error, match=message):
        tiny_decoder("llama")(**{name: paddle.to_tensor(each) for name, each in arguments.items()})


@pytest.mark.parametrize(
    ("family", "every", "becomes"), [("llama", 1, "mixtral"), ("qwen3", 2, "qwen3_moe")]
)
def test_upcycling_keeps_the_logits_and_the_export_reads_back(tmp_path, family, every, becomes):
    model = tiny_decoder(family)
    model.layers[1].mlp.down_proj.weight.stop_gradient = True
    dense = values(model(ids()).logits)
    output = pm.upcycle(model, 4, 2, every, z_loss=True)(ids())
    np.testing.assert_allclose(values(output.logits), dense, atol=1e-5)
    assert output.tokens_per_expert.shape == [2 // every, 4] and output.z_loss is not None
    assert [each.stop_gradient for each in model.layers[1].mlp.parameters()] == [False, False, True]
    model.save_pretrained(tmp_path)
    assert load(tmp_path).config == model.config and model.config.model_type == becomes
    assert bits(load(tmp_path)(ids()).logits) == bits(output.logits)


@pytest.mark.ranks(4)
def test_upcycling_after_sharding_gives_what_it_does_before():
    layout = pm.Layout(tp=2, ep=4, expert_tp=1)
    before = pm.shard_model(pm.upcycle(tiny_decoder("llama"), 4, 2, seed=3), layout)
    after = pm.shard_model(tiny_decoder("llama"), layout)
    with pytest.raises(ValueError, match="ep=4 does not divide num_experts=6"):
        pm.upcycle(after, 6, 2)
    with pytest.raises(ValueError, match="top_k=2 is more than num_experts=1"):
        pm.upcycle(after, 4 if dist.get_rank() else 1, 2)
    with pytest.raises(ValueError, match="upcycle in different ways"):
        pm.upcycle(after, 4, 2, seed=dist.get_rank())
    pm.upcycle(after, 4, 2, seed=3)
    assert state_bits(after.state_dict()) == state_bits(before.state_dict())
    for each in (before, after):
        forward(each, plain_batch(), layout).loss.backward()
    assert len({*on_every_rank(norm_of(before, layout)), norm_of(after, layout)}) == 1


@pytest.mark.parametrize(
    ("family", "changes", "every", "message"),
    [
        ("llama", {}, 2, "mixtral, which cannot have every=2"),
        ("llama", {"mlp_bias": True}, 1, "cannot have mlp_bias=True"),
        ("llama", {"attention_bias": True}, 1, "cannot have attention_bias=True"),
        ("mixtral", {}, 1, "has experts already"),
    ],
)
def test_a_refused_upcycling_changes_nothing(family, changes, every, message):
    model = tiny_decoder(family, **changes)
    before = model.config, state_bits(model.state_dict())
    with pytest.raises(ValueError, match=message):
        pm.upcycle(model, 4, 2, every)
    assert (model.config, state_bits(model.state_dict())) == before


def test_a_checkpoint_notices_what_changes_the_maths(tmp_path):
    pm.save_checkpoint(tmp_path, tiny_decoder("mixtral"))
    with pytest.warns(UserWarning, match="rope_theta of model was 1000000.0 and is now 5"):
        pm.load_checkpoint(tmp_path, tiny_decoder("mixtral", rope_theta=5))
    with pytest.raises(ValueError, match="head_dim"):
        pm.load_checkpoint(
            tmp_path, tiny_decoder("mixtral", num_attention_heads=2, num_key_value_heads=1)
        )


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_agrees_with_the_cpu(gpu, tmp_path, family, dtype):
    def figures(model):
        loss = model(**padded_batch()).loss
        loss.backward()
        return loss.item(), norm_of(model, pm.Layout())

    tiny_decoder(family).save_pretrained(tmp_path)
    got = figures(load(tmp_path, dtype=dtype))
    paddle.set_device("cpu")
    assert got == pytest.approx(figures(load(tmp_path)), rel=1e-3 if dtype == "float32" else 0.1)

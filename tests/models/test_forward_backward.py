"""The arguments and results of `forward_backward` and `evaluate`."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.comm import deferred_read
from paddle_moe.models import CausalLMConfig
from support.decoders import fields_of, load, norm_of, plain_batch, tiny_decoder
from support.models import ids
from support.packing import own_batches, step_of
from support.ranks import counting_collectives, mine
from support.tensors import values

two = pytest.mark.ranks(2)


def batch_with(counted, seed=0, rows=1):
    """So many labels a row."""
    own = ids(seed, rows)
    return {
        "input_ids": own,
        "labels": paddle.to_tensor(np.where(np.arange(9) <= counted, own, -100)),
    }


def joined(batches):
    return {name: paddle.concat([each[name] for each in batches]) for name in batches[0]}


def gradients(model):
    found = np.concatenate([values(each.grad).ravel() for each in model.parameters()])
    model.clear_gradients(False)
    return found


def test_micro_batches_with_very_different_numbers_of_labels():
    model, batches = tiny_decoder("llama"), [batch_with(1), batch_with(8, 1, rows=3)]
    whole = model(**joined(batches))
    whole.loss.backward()
    expected = gradients(model)
    result = model.forward_backward(iter(batches))
    assert (result.tokens, whole.tokens, result.aux_loss, result.z_loss) == (25, 25, None, None)
    assert result.loss.item() == pytest.approx(whole.loss.item())
    np.testing.assert_allclose(gradients(model), expected, atol=1e-6)


@pytest.mark.parametrize(("fields", "weight"), [({}, 0.002), ({"router_aux_loss_coef": 0.5}, 1)])
def test_the_balance_loss_has_the_configs_weight_times_top_k(fields, weight):
    model = tiny_decoder("mixtral", **fields)
    output = model(**plain_batch())
    (output.loss + weight * output.aux_loss).backward()
    expected = gradients(model)
    result = model.forward_backward([plain_batch()])
    assert result.tokens_per_expert.tolist() == output.tokens_per_expert.tolist()
    np.testing.assert_allclose(gradients(model), expected, atol=1e-6)


def test_output_router_logits_is_refused_as_an_argument_and_passes_in_a_file(tmp_path):
    model = tiny_decoder("mixtral")
    model.config.other["output_router_logits"] = True
    model.save_pretrained(tmp_path)
    assert CausalLMConfig(**load(tmp_path).config.to_dict()).other["output_router_logits"]
    for call in (
        lambda **given: CausalLMConfig("mixtral", **fields_of("mixtral"), **given),
        lambda **given: load(tmp_path, **given),
        lambda **given: model(ids(), **given),
    ):
        with pytest.raises(ValueError, match="Use model.forward_backward"):
            call(output_router_logits=True)


def test_evaluation_has_no_dropout_counts_nothing_and_keeps_the_mode():
    model = tiny_decoder("ernie4_5_moe")
    expected, bias = model(**plain_batch()), values(model.layers[1].mlp.correction_bias)
    model.update_balance(0)
    model.layers[0].self_attn.dropout.p = 0.5
    result = model.evaluate([plain_batch()])
    model.update_balance(1)
    assert [result.loss.item(), result.aux_loss.item()] == pytest.approx(
        [expected.loss.item(), expected.aux_loss.item()]
    )
    assert model.layers[0].self_attn.dropout.training and result.loss.stop_gradient
    assert (values(model.layers[1].mlp.correction_bias) == bias).all()


def test_a_step_without_a_counted_token():
    model = tiny_decoder("llama")
    result = model.forward_backward([batch_with(0)])
    assert (result.loss, result.tokens) == (0, 0) and not gradients(model).any()


@two
@pytest.mark.parametrize("degrees", [{}, {"ep": 2}])
@pytest.mark.parametrize("counts", [(3, 2), (2, 0)])
def test_ranks_bring_different_numbers_of_batches(degrees, counts):
    layout, whole = pm.Layout(**degrees), tiny_decoder("mixtral")
    model = pm.shard_model(tiny_decoder("mixtral"), layout)
    by_rank = [[batch_with(2 + 3 * n, 9 * r + n) for n in range(c)] for r, c in enumerate(counts)]
    outputs = [whole(**joined([e[n] for e in by_rank if n < len(e)])) for n in range(counts[0])]
    tokens = sum(each.tokens.item() for each in outputs)
    loss = sum(each.loss * each.tokens.item() for each in outputs) / tokens
    aux = sum(each.aux_loss for each in outputs) / len(outputs)
    (loss + aux).backward()
    for result in (
        model.evaluate(mine(*by_rank)),
        model.forward_backward(mine(*by_rank), aux_loss_coef=1),
    ):
        found = [result.loss.item(), result.aux_loss.item(), result.tokens.item()]
        assert found == pytest.approx([loss.item(), aux.item(), tokens], rel=1e-5)
    assert norm_of(model, layout) == pytest.approx(np.linalg.norm(gradients(whole)), rel=1e-5)


@two
def test_one_rank_has_no_labels():
    model = pm.shard_model(tiny_decoder("llama"), pm.Layout())
    result = model.evaluate([batch_with(mine(8, 0))])
    assert result.loss.item() == pytest.approx(tiny_decoder("llama")(**batch_with(8)).loss.item())


@two
def test_plain_calls_in_eval_mode_make_no_collective():
    model = pm.shard_model(tiny_decoder("mixtral"), pm.Layout())
    model.eval()
    with counting_collectives() as calls, paddle.no_grad():
        outputs = [model(**plain_batch()) for _ in range(mine(3, 2))]
    assert calls == [] and outputs[0].tokens == 32


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        (plain_batch(), {}, TypeError, "batches must be a list of dicts"),
        ([ids()], {}, TypeError, r"batches\[0\] must be a dict"),
        ([], {}, ValueError, "empty on every rank"),
        (
            [{"input_ids": ids(), "label": ids()}],
            {},
            ValueError,
            "Missing: labels. Unexpected: label",
        ),
        (
            [plain_batch(), {"input_ids": ids() + 31, "labels": ids()}],
            {},
            ValueError,
            "ids hold 61",
        ),
        (
            [plain_batch(), {"input_ids": ids(), "labels": ids() - 1}],
            {},
            ValueError,
            "labels hold -1",
        ),
        ([plain_batch()], {"aux_loss_coef": -1}, ValueError, "aux_loss_coef is -1"),
        ([plain_batch()], {"scaler": 1024}, TypeError, "scaler must be a GradScaler"),
        ([plain_batch()], {"optimizer": "adam"}, TypeError, "optimizer must be an optimizer"),
    ],
)
def test_bad_input_changes_no_gradient(batches, options, error, message):
    model = tiny_decoder("mixtral")
    with pytest.raises(error, match=message):
        model.forward_backward(batches, **options)
    assert all(each.grad is None for each in model.parameters())


def test_a_forward_that_a_step_would_not_run():
    model = tiny_decoder("llama")
    model.register_forward_post_hook(lambda *_: None)
    with pytest.raises(TypeError, match="has a forward or hooks of its own"):
        model.forward_backward([plain_batch()])


@two
@pytest.mark.parametrize("degrees", [{"pp": 2}, {"tp": 2}])
def test_what_one_rank_gets_wrong_is_raised_on_all(degrees):
    layout, good = pm.Layout(**degrees), [plain_batch()]
    model = pm.shard_model(tiny_decoder("mixtral"), layout)
    for batches, options, error, message in [
        ([{"input_ids": ids()}], {}, ValueError, "Missing: labels"),
        (good * 2, {}, ValueError, "Ranks 0 and 1 have different batches"),
        ([batch_with(8, 1, rows=4)], {}, ValueError, "batches hold different tokens"),
        (
            [plain_batch() | {"position_ids": 2 * paddle.arange(9)[None]}],
            {},
            ValueError,
            "different tokens",
        ),
        (good, {"z_loss_coef": 1}, ValueError, "differ in their call"),
    ]:
        with pytest.raises(error, match=message):
            model.forward_backward(mine(good, batches), **mine({}, options))
    with pytest.raises(ValueError, match="differ in their call"):
        mine(model.evaluate, model.forward_backward)(good)
    assert model.forward_backward(own_batches(step_of(0), layout)).tokens > 0


@two
def test_a_model_needs_a_layout_to_which_its_optimizer_may_add_zero():
    with pytest.raises(ValueError, match="has no layout"):
        tiny_decoder("llama").forward_backward([plain_batch()])
    model = pm.shard_model(tiny_decoder("llama"), pm.Layout())
    inner = pm.optimizer.SGD(1.0, model.parameters())
    optimizer = pm.optimizer.DistributedOptimizer(inner, pm.Layout(sharding=2))
    assert model.forward_backward([plain_batch()], optimizer=optimizer).tokens == 64


@two
def test_a_bad_id_that_a_gpu_reports_late_is_raised_once_and_before_a_step(monkeypatch):
    model, good = pm.shard_model(tiny_decoder("llama"), pm.Layout(tp=2)), [plain_batch()] * 3
    model.forward_backward(good)
    monkeypatch.setattr(deferred_read, "delay_on", lambda _: 1)
    model.forward_backward([{"input_ids": ids() + 1, "labels": ids()}, *good])
    model.clear_gradients(False)
    with pytest.raises(ValueError, match="batches' ids hold 31"):
        model.forward_backward(good)
    assert all(each.grad is None for each in model.parameters())
    assert [model.forward_backward(good).tokens for _ in range(3)] == [96] * 3

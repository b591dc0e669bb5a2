"""Uneven, packed micro-batches on every layout, against the float64 model of support/reference."""

import functools

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe.models import CausalLM, CausalLMConfig
from support import reference
from support.decoders import fields_of, load
from support.jobs import AUX, STEPS, Job, config_of, new_model
from support.models import state_bits, tiny_gpt2
from support.packing import own_batches, step_of
from support.ranks import counting_collectives, init_fleet, on_every_rank
from support.runs import casting
from support.tensors import values

four, nccl, slow = pytest.mark.ranks(4), pytest.mark.fake_gpu, pytest.mark.slow


@functools.cache
def expected(family, tied):
    """Each step's figures, and the weights at the end."""
    model = reference.Reference(config_of(family, tied), new_model(family, tied).state_dict(), AUX)
    figures = [model.step(step_of(step)) for step in range(STEPS)]
    assert min(each.norm for each in figures) > reference.LIMIT
    return figures, {"lm_head.weight": model.weights["embed_tokens.weight"]} | model.weights


def assert_follows(job, figures, family, tied):
    wanted, weights = expected(family, tied)
    np.testing.assert_allclose(figures, wanted, rtol=2e-5)
    for name, each in pm.gather_state_dict(job.model, job.layout).items():
        np.testing.assert_allclose(values(each), weights[name], atol=5e-5, err_msg=name)
    if job.layout.world_size > 1:
        assert on_every_rank(figures) == [figures] * job.layout.world_size
        assert pm.check_replicas(job.model, job.layout) == []


def case(family, tied, recompute, *marks, **degrees):
    words = [family, "tied" * tied, "recompute" * recompute, "NCCL" * (nccl in marks)]
    name = " ".join(filter(None, [*words, *(f"{k}={v}" for k, v in degrees.items())]))
    return pytest.param(family, tied, recompute, degrees, marks=marks, id=name)


@pytest.mark.parametrize(
    ("family", "tied", "recompute", "degrees"),
    [
        case("llama", False, False),
        case("qwen3_moe", False, True),
        case("granitemoe", True, False),
        case("ernie4_5_moe", True, True),
        case("granitemoe", True, False, four, slow),
        case("granitemoe", True, True, four, tp=2, ep=2),
        case("granitemoe", True, False, four, pp=2, tp=2),
        case("granitemoe", True, True, four, pp=4),
        case("qwen3_moe", False, False, four, slow, pp=4),
        case("qwen3_moe", False, True, four, pp=2, ep=2, sharding=2),
        case("qwen3_moe", False, True, four, slow, tp=4),
        case("ernie4_5_moe", True, False, four, nccl, pp=2, ep=2, sharding=2),
        case("ernie4_5_moe", True, True, four, nccl, pp=2, tp=2, ep=2, expert_tp=1),
        case("ernie4_5_moe", True, True, four, nccl, pp=2),
        case("qwen3", True, True, pytest.mark.ranks(3), slow, pp=3),
        case("mixtral", False, False, pytest.mark.ranks(2), nccl, pp=2),
    ],
)
def test_training_follows_the_float64_model(family, tied, recompute, degrees):
    layout = pm.Layout(**degrees)
    job = Job(new_model(family, tied, layout, recompute=recompute), layout)
    assert_follows(job, list(map(job.step, range(STEPS))), family, tied)


@four
def test_with_a_plain_optimizer():
    layout = pm.Layout(pp=2, ep=2)
    job = Job(new_model("granitemoe", True, layout), layout, wraps=False)
    assert_follows(job, list(map(job.step, range(STEPS))), "granitemoe", True)


@pytest.mark.slow
@pytest.mark.ranks(4, "fleet")
def test_on_fleets_layout():
    layout = init_fleet(pp_degree=2, mp_degree=2)
    job = Job(new_model("granitemoe", True, layout), layout)
    assert_follows(job, list(map(job.step, range(STEPS))), "granitemoe", True)


@four
@pytest.mark.parametrize(
    ("family", "tied"), [("granitemoe", True), pytest.param("qwen3_moe", False, marks=slow)]
)
def test_the_layout_changes_at_each_checkpoint(shared_path, family, tied):
    figures = []
    for step, degrees in enumerate([{"pp": 2, "ep": 2, "sharding": 2}, {"tp": 2}, {"pp": 4}]):
        layout = pm.Layout(**degrees)
        job = Job(new_model(family, tied, layout, seed=1 + step), layout)
        if step:
            pm.load_checkpoint(shared_path, job.model, job.optimizer)
        figures.append(job.step(step))
        pm.save_checkpoint(shared_path, job.model, job.optimizer)
    assert_follows(job, figures, family, tied)


@pytest.mark.slow
@four
@pytest.mark.parametrize(("family", "tied"), [("granitemoe", True), ("ernie4_5_moe", False)])
def test_a_new_model_and_its_export_are_the_same_on_every_layout(shared_path, family, tied):
    whole = state_bits(new_model(family, tied).state_dict())
    for number, degrees in enumerate(
        [{"pp": 2, "tp": 2}, {"pp": 4}, {"pp": 2, "ep": 2}, {"tp": 2, "ep": 2}]
    ):
        layout = pm.Layout(**degrees)
        made = new_model(family, tied, layout, seed=1 + layout.rank)
        for model in [made, *([load(shared_path, layout=layout)] if number else [])]:
            own = state_bits(pm.gather_state_dict(model, layout))
            assert own.items() <= whole.items() and (len(own) < len(whole)) == (layout.pp > 1)
            assert set().union(*on_every_rank(set(own))) == set(whole)
        made.save_pretrained(shared_path)
        assert state_bits(load(shared_path).state_dict()) == whole


def test_new_weights_are_independent_draws():
    sizes = {"vocab_size": 9000, "hidden_size": 64, "initializer_range": 0.5}
    first, second = (
        CausalLM(CausalLMConfig("mixtral", **fields_of("mixtral", **sizes))) for _ in "ab"
    )
    table, stack = values(first.embed_tokens.weight), values(first.layers[0].mlp.experts.w1)
    assert table.std() == pytest.approx(0.5, rel=0.01) and len(np.unique(table, axis=0)) == 9000
    others = first.lm_head.weight, second.embed_tokens.weight
    assert len(np.unique(stack, axis=0)) == 4 and not any(
        (table == values(e)).all() for e in others
    )


@four
def test_upcycling_on_stages_of_which_one_gets_no_experts():
    layout, whole = pm.Layout(pp=4), pm.upcycle(new_model("qwen3", True), 4, 2, every=2)
    model = pm.upcycle(new_model("qwen3", True, layout), 4, 2, every=2)
    assert state_bits(model.state_dict()).items() <= state_bits(whole.state_dict()).items()
    ours, theirs = (each.evaluate(own_batches(step_of(0), layout)) for each in (model, whole))
    assert ours.tokens_per_expert.tolist() == theirs.tokens_per_expert.tolist()
    assert ours.aux_loss.item() == pytest.approx(theirs.aux_loss.item())


@four
@nccl
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_on_a_pipeline_with_a_scaler(dtype):
    layout = pm.Layout(pp=2, ep=2, sharding=2)
    with casting("O2", "float16"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=256) if dtype == "float16" else None
    model = new_model("granitemoe", True, layout, dtype=dtype, recompute=True)
    job = Job(model, layout, scaler=scaler)
    tolerance = {"float16": 2**-6, "bfloat16": 2**-4}[dtype]
    np.testing.assert_allclose(
        list(map(job.step, range(STEPS))), expected("granitemoe", True)[0], tolerance
    )
    assert pm.check_replicas(model, layout) == [] and (scaler is None or scaler.is_enable())


@four
@nccl
def test_an_overflow_on_one_stage_lowers_the_scale_on_all():
    layout = pm.Layout(pp=4)
    with casting("O2", "float16"):
        scaler = paddle.amp.GradScaler(init_loss_scaling=256, decr_every_n_nan_or_inf=1)
    job = Job(new_model("qwen3_moe", False, layout, dtype="float16"), layout, scaler=scaler)
    before = state_bits(job.model.state_dict())
    if layout.pp_rank == 1:
        job.model.parameters()[0].register_hook(lambda gradient: gradient * np.inf)
    with pytest.warns(RuntimeWarning, match="step skipped"):
        job.step(0)
    assert state_bits(job.model.state_dict()) == before and scaler.state_dict()["scale"] == 128


@four
@nccl
def test_buckets_travel_once_and_in_the_last_backward():
    layout = pm.Layout(pp=2)
    job = Job(new_model("llama", False, layout, recompute=True), layout)
    for step in range(4):
        job.step(step)
    with counting_collectives() as in_backward:
        job.model.forward_backward(own_batches(step_of(1), layout), optimizer=job.optimizer)
    with counting_collectives() as in_step:
        job.optimizer.step()
    assert in_backward.count("reduce_scatter_tensor") == 1 == in_step.count("all_reduce")


@pytest.mark.slow
@four
@pytest.mark.parametrize("tied", [True, False])
def test_gpt2_on_stages(shared_path, tied):
    def run(**degrees):
        layout, model = (
            pm.Layout(**degrees),
            tiny_gpt2(experts=4, n_layer=3, tie_word_embeddings=tied),
        )
        model.recompute = "pp" in degrees
        return list(map(Job(pm.shard_model(model, layout), layout).step, range(STEPS)))

    np.testing.assert_allclose(run(pp=2, tp=2), run(), rtol=2e-5)
    whole, layout = tiny_gpt2(tie_word_embeddings=tied), pm.Layout(pp=2, tp=2)
    pm.shard_model(tiny_gpt2(tie_word_embeddings=tied), layout).save_pretrained(shared_path)
    assert state_bits(type(whole).from_pretrained(shared_path).state_dict()) == state_bits(
        whole.state_dict()
    )


@four
def test_a_pipeline_is_called_without_gradients_only():
    layout, batch = pm.Layout(pp=2, tp=2), own_batches(step_of(0), pm.Layout(tp=4))[0]
    whole = new_model("granitemoe", True)
    model = pm.shard_model(new_model("granitemoe", True), layout)
    with pytest.raises(RuntimeError, match="Train with model.forward_backward"):
        model(**batch)
    with paddle.no_grad():
        ours, theirs = model(**batch), whole(**batch)
    for name in ("logits", "last_hidden_state", "loss", "tokens"):
        np.testing.assert_allclose(values(ours[name]), values(theirs[name]), atol=1e-5)


@four
def test_stages_that_were_not_seeded_alike_get_one_tied_weight():
    layout = pm.Layout(pp=4)
    model = pm.shard_model(new_model("llama", True, seed=layout.rank), layout)
    assert pm.check_replicas(model, layout) == []
    assert [len(each) for each in on_every_rank(list(model.state_dict()))] == [18, 8, 8, 11]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", ["freezes the rest", "freezes it", "loads it"])
def test_code_that_goes_by_names_treats_the_copies_of_a_tied_weight_alike(edit):
    def run(layout):
        model = new_model("llama", True, layout)
        for name, each in model.named_parameters():
            if edit != "loads it":
                each.stop_gradient = ("embed" in name) == (edit == "freezes it")
            elif name == "embed_tokens.weight":
                each.set_value(2 * each)
        return list(map(Job(model, layout).step, range(2)))

    np.testing.assert_allclose(run(pm.Layout(pp=2)), run(pm.Layout()), rtol=2e-5)


@pytest.mark.ranks(2)
def test_a_tied_weight_that_one_stage_has_changed(shared_path):
    layout = pm.Layout(pp=2)
    job = Job(new_model("llama", True, layout), layout)
    weight = job.model.lm_head.weight
    weight.stop_gradient = layout.rank == 1
    for call in (lambda: job.step(0), lambda: pm.sync_gradients(job.model, layout)):
        with pytest.raises(ValueError, match="frozen on only some of its stages"):
            call()
    weight.stop_gradient = False
    weight.set_value(weight * (1 + layout.rank))
    with pytest.raises(
        ValueError, match="replicas of the tied parameter 'embed_tokens.weight' differ"
    ):
        job.step(0)
    with pytest.raises(ValueError, match="an export would keep only one"):
        job.model.save_pretrained(shared_path)
    with pytest.raises(ValueError, match="different values for 'model/embed_tokens.weight'"):
        pm.save_checkpoint(shared_path, job.model)

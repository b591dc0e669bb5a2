"""Which weights take Muon, as `describe` shows it and as a step does it."""

import re

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.sharding import declare_parts
from support.decoders import tiny_decoder
from support.models import tiny_gpt2
from support.ranks import mine
from support.tensors import parameter


class Table(nn.Embedding):
    pass


def foreign(head="lm_head"):
    mlp = {"gate": nn.Linear(4, 3), "gate_proj": nn.Linear(4, 6), "down_proj": nn.Linear(6, 4)}
    layers = {"tokens": nn.Embedding(9, 4), "places": Table(5, 4), "conv": nn.Conv1D(4, 4, 3)}
    return nn.LayerDict(layers | {"mlp": nn.LayerDict(mlp), head: nn.Linear(4, 9)})


def shown(model):
    rows = [re.split(r"\s\s+", line) for line in pm.describe(model, pm.Layout()).splitlines()[2:]]
    return {row[0]: row[-1].removeprefix("Muon, ") for row in rows if row[-1] != "AdamW"}


def taken(model, optimizer):
    """By the state that a step leaves."""
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    own = {n for n, p in model.named_parameters() if "moment2" not in optimizer.rule_state.of(p)}
    assert own == shown(dict(model.named_parameters())).keys()
    return {name.removesuffix(".weight") for name in own}


def test_our_models():
    model = tiny_decoder("ernie4_5_moe", num_hidden_layers=2, moe_num_shared_experts=1)
    own = {n.removeprefix("layers.1."): each for n, each in shown(model).items() if ".0." not in n}
    assert own == {
        "self_attn.q_proj.weight": "1 of [16, 16]",
        "self_attn.k_proj.weight": "1 of [16, 8]",
        "self_attn.v_proj.weight": "1 of [16, 8]",
        "self_attn.o_proj.weight": "1 of [16, 16]",
        "mlp.experts.w1": "8 of [16, 12]",
        "mlp.experts.w2": "4 of [12, 16]",
        "mlp.shared_experts.up_proj.weight": "2 of [16, 12]",
        "mlp.shared_experts.down_proj.weight": "1 of [12, 16]",
    }
    model = tiny_gpt2(experts=4)
    optimizer = pm.optimizer.Muon(0.1, model.parameters(), muon_qkv_update_mode="split_head")
    assert {name.rpartition(".")[2] for name in taken(model, optimizer)} >= {"c_attn", "w1", "w2"}
    size, heads = model.config.n_embd, model.config.n_head
    wanted = f"{3 * heads} of [{size}, {size // heads}]"
    assert shown(model)["transformer.h.0.attn.c_attn.weight"] == wanted


@pytest.mark.parametrize("head", ["lm_head", "head", "output", "embed_out"])
@pytest.mark.parametrize("given", [lambda model: model, lambda m: pm.create_param_groups(m, 0.1)])
def test_other_peoples_models(head, given):
    model = foreign(head)
    assert taken(model, pm.optimizer.Muon(0.1, given(model))) == {"mlp.gate_proj", "mlp.down_proj"}


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["embed", "bias", "lm_head", "mlp.gate"], {"mlp.gate_proj", "mlp.down_proj"}),
        (["down"], {"mlp.gate_proj"}),
        (["mlp.gate_proj"], {"mlp.down_proj"}),
        (["mlp."], set()),
    ],
)
def test_patterns(patterns, left):
    model = foreign()
    options = {"muon_exclude_patterns": ["places", *patterns]}
    assert taken(model, pm.optimizer.Muon(0.1, model.named_parameters(), **options)) == left


def test_only_the_last_parts_of_a_name_count():
    model = nn.LayerDict({"text_embedder": nn.LayerDict({"head": foreign()})})
    found = taken(model, pm.optimizer.Muon(0.1, model))
    assert found == {f"text_embedder.head.mlp.{name}_proj" for name in ("gate", "down")}


def test_names_are_asked_for_where_the_choice_depends_on_them():
    model = foreign()
    del model["places"]
    with pytest.raises(ValueError, match="has the shape of a head.*Pass the model itself"):
        pm.optimizer.Muon(0.1, model.parameters())
    with pytest.raises(ValueError, match="has 'down_proj', but .* only Paddle's names"):
        pm.optimizer.Muon(0.1, model.mlp.parameters(), muon_exclude_patterns=["down_proj"])
    optimizer = pm.optimizer.Muon(0.1, model.mlp.parameters())
    pm.describe(model, pm.Layout())  # which learns the names, too late to change a rule
    assert "gate" in taken(model.mlp, optimizer)
    del model["conv"]
    optimizer = pm.optimizer.Muon(0.1, [{"params": model.named_parameters(), "use_muon": True}])
    assert "lm_head" in taken(model, optimizer) and "tokens.weight" not in shown(model)
    with pytest.raises(TypeError, match="A group's params must be parameters"):
        pm.optimizer.Muon(0.1, [{"params": model.lm_head}])


def test_what_only_looks_like_something_else():
    class Conv1D(nn.Linear):  # as in GPT-2
        pass

    block = nn.LayerDict({"gate": nn.Linear(4, 2), "experts": nn.LayerList([Conv1D(4, 4)])})
    model = nn.LayerDict({"block": block, "embed_proj": nn.Linear(4, 4)})
    model.places = model.create_parameter([1, 5, 4])
    assert taken(model, pm.optimizer.Muon(0.1, model)) == {"block.experts.0", "embed_proj"}


class Mixer(nn.Conv1DTranspose):
    pass


class EmbeddingProjection(nn.Linear):
    pass


def misleading():
    """Neither the model's names nor Paddle's say what these are."""
    experts = nn.LayerList([nn.LayerDict({"gate": nn.Linear(4, 6)})])
    block = nn.LayerDict({"gate": nn.Linear(4, 2), "experts": experts})
    return nn.LayerDict({"a": Mixer(4, 6, 3), "b": Table(5, 3), "block": block})


def test_the_class_of_a_layer_decides():
    model = misleading()
    model["c"] = nn.Conv1D(4, 6, 3, weight_attr=paddle.utils.unique_name.generate("kernel"))
    model["d"] = nn.Embedding(7, 3, weight_attr=paddle.utils.unique_name.generate("words"))
    model["e"] = EmbeddingProjection(4, 6)
    assert taken(model, pm.optimizer.Muon(0.1, model)) == {"block.experts.0.gate", "e"}


@pytest.mark.parametrize("listing", ["named_parameters", "parameters"])
def test_a_list_that_hides_a_class_raises(listing):
    named = nn.Conv1D(4, 6, 3, weight_attr=paddle.utils.unique_name.generate("kernel"))
    for layer in (Table(5, 3), Mixer(4, 6, 3), named):
        with pytest.raises(ValueError, match='Pass the model itself.*"use_muon"'):
            pm.optimizer.Muon(0.1, getattr(layer, listing)())
        group = {"params": getattr(layer, listing)(), "use_muon": False}
        assert not taken(layer, pm.optimizer.Muon(0.1, [group]))


def test_what_any_list_may_hold():
    class Projection(nn.Linear):
        pass

    name = paddle.utils.unique_name.generate("kernel")
    layers = [Projection(4, 6), nn.Linear(4, 6, name, False), pm.MoELayer(4, 6, 2, 1)]
    model = nn.LayerList(layers)
    model.free = paddle.create_parameter([2, 4, 6], "float32")
    found = taken(model, pm.optimizer.Muon(0.1, model.parameters()))
    assert found == {"0", "1", "2.experts.w1", "2.experts.w2", "free"}


def test_a_router_is_known_by_the_names_beside_it():
    block = misleading().block
    assert taken(block, pm.optimizer.Muon(0.1, block.named_parameters())) == {"experts.0.gate"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1D(2, 6, 5).weight,
        lambda: nn.Conv2D(2, 6, 5).weight,
        lambda: parameter(weight=np.zeros((2, 2, 6, 10))),
    ],
)
def test_use_muon_is_not_ignored_for_what_is_no_matrix(make):
    with pytest.raises(ValueError, match="takes only matrices and stacks of them"):
        pm.optimizer.Muon(0.1, [{"params": [make()], "use_muon": True}])


@pytest.mark.parametrize("listing", ["named_parameters", "parameters"])
@pytest.mark.parametrize("name", ["tok_emb", "wte", "embed_tokens.weight", "word_embedding"])
def test_in_a_list_an_embedding_is_known_by_the_name_in_its_param_attr(listing, name):
    table, matrix = map(paddle.utils.unique_name.generate, (name, f"{name[:3]}_emb_proj"))
    model = nn.LayerList([nn.Embedding(7, 3, weight_attr=table), nn.Linear(3, 4, matrix, False)])
    assert taken(model, pm.optimizer.Muon(0.1, getattr(model, listing)())) == {"1"}


def test_heads_need_not_be_known_where_only_experts_train():
    model = tiny_decoder("mixtral")
    experts = model.layers[0].mlp.experts
    assert taken(experts, pm.optimizer.Muon(0.1, experts, muon_qkv_update_mode="split_head"))


def test_declared_parts_outlast_a_cut():
    weight = declare_parts(parameter(weight=paddle.zeros([4, 16]).numpy()), [8, 4, 4])
    cut = pm.sharding.split_parameter(weight, pm.Layout())
    assert shown({"qkv": cut}) == {"qkv": "1 of [4, 8] + 2 of [4, 4]"}
    for parts, options in (([3, 2], {}), (2, {"groups": 3}), (2, {"head_size": 3}), (10**12, {})):
        with pytest.raises(ValueError, match=r"shape \[4, 16\] has no"):
            declare_parts(weight, parts, **options)


@pytest.mark.ranks(2)
def test_all_ranks_raise_for_a_class_that_is_hidden_on_one():
    layer = mine(nn.Linear(5, 3), Table(5, 3))
    optimizer = pm.optimizer.Muon(0.1, layer.parameters())
    optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout(pp=2))
    layer.weight.sum().backward()
    with pytest.raises(ValueError, match="does not show its layer's class"):
        optimizer.step()

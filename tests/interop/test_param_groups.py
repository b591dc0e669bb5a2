import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from support.tensors import parameter, set_gradient, values

split = pm.split_params_into_different_groups_for_optimizer
STOCK = [
    paddle.optimizer.SGD,
    paddle.optimizer.Momentum,
    paddle.optimizer.Adam,
    paddle.optimizer.AdamW,
]


def names(groups):
    return {group["name"]: [each.name for each in group["params"]] for group in groups}


def test_each_kind_gets_its_group_with_the_options_of_its_source():
    made = [
        parameter([1], name="b1", is_expert=True, group_name="b"),
        parameter([1], name="gate", is_gate=True),
        parameter([1], "bfloat16", name="half"),
        parameter([1], "bfloat16", name="a1", is_expert=True, group_name="a"),
        parameter([1], name="single"),
        parameter([1], name="norm", is_norm=True),
    ]
    source = {"name": "all", "params": made, "learning_rate": 0.5, "weight_decay": 0.1}
    before = copy.copy(source), list(made)
    groups = split(source)
    assert isinstance(groups, tuple)
    assert list(names(groups).items()) == [
        ("all", ["half"]),
        ("fp32", ["single"]),
        ("norm", ["norm"]),
        ("gate", ["gate"]),
        ("a", ["a1"]),
        ("b", ["b1"]),
    ]
    assert [group.get("sync_tp", False) for group in groups] == [0, 0, 1, 1, 0, 0]
    assert [group.get("moe", False) for group in groups] == [0, 0, 0, 0, 1, 1]
    assert {(group["learning_rate"], group["weight_decay"]) for group in groups} == {(0.5, 0.1)}
    assert source.keys() == before[0].keys() and list(map(id, made)) == list(map(id, before[1]))


def test_a_float32_model_has_no_fp32_group():
    assert list(names(split([parameter([1]), parameter([1])]))) == ["default"]


def test_names_are_unique():
    def group(name):
        return {"name": name, "params": [parameter([1]), parameter([1], is_norm=True)]}

    groups = split((group("a"), group("b"), group("b"), group("norm")))
    assert len(names(groups)) == len(groups) == 8
    assert [each["name"] for each in groups][:4] == ["a", "a.norm", "b", "b.norm"]


@pytest.mark.parametrize("kind", [*STOCK, pm.optimizer.AdamW])
def test_empty_groups_crash_no_optimizer(kind):
    expert = parameter([1.0], is_expert=True)
    kind(0.1, parameters=split([{"params": []}, {"params": iter([expert])}])).step()
    assert values(expert)[0] < 0


def test_both_halves_of_a_group_are_stepped_with_its_options():
    dense, expert = parameter([0], weight=[1]), parameter([0], weight=[1], is_expert=True)
    groups = split({"params": [dense, expert], "learning_rate": 0.5, "weight_decay": 0.2})
    paddle.optimizer.AdamW(1.0, parameters=groups).step()
    assert [values(dense)[0], values(expert)[0]] == pytest.approx([0.9, 0.9])


def test_bad_groups():
    weight = parameter([1], name="w")
    with pytest.raises(
        ValueError, match=r"'w' is in both param_groups\[0\].* and param_groups\[1\]"
    ):
        split([{"params": [weight]}, {"params": [weight]}])
    with pytest.raises(ValueError, match=r"param_groups\[0\] has no 'params'"):
        split({"parameters": [weight]})
    for bad, message in [
        ("w", "param_groups must be a list of dicts, or one dict, not str"),
        ([3], r"param_groups\[0\] must be a dict, not int"),
        ({"params": {weight}}, "is a set"),
        ({"params": [("w", weight)]}, r"\['params'\]\[0\] must be a parameter, not tuple"),
    ]:
        with pytest.raises(TypeError, match=message):
            split(bad)


class MyRMSNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([4])


def model():
    gated_mlp = nn.LayerDict({"gate": nn.Linear(4, 4), "up": nn.Linear(4, 4)})
    block = nn.LayerDict({"gate": nn.Linear(4, 2), "experts": nn.LayerList([gated_mlp])})
    for each in block["experts"].parameters():
        each.is_expert = True
    made = nn.LayerDict(
        {"in": nn.Linear(4, 4), "ln": nn.LayerNorm(4), "rms": MyRMSNorm(), "block": block}
    )
    made["mlp"] = nn.LayerDict({"gate": nn.Linear(4, 4, bias_attr=False)})
    made["out"] = nn.Linear(4, 4)
    made["out"].weight = made["in"].weight
    made["out"].bias.stop_gradient = True
    for name, each in made.named_parameters():
        each.name = name
    return made


def test_create_param_groups():
    groups = pm.create_param_groups(model(), 0.1)
    assert names(groups) == {
        "default": ["in.weight", "in.bias", "mlp.gate.weight", "out.bias"],
        "norm": ["ln.weight", "ln.bias", "rms.scale"],
        "gate": ["block.gate.weight", "block.gate.bias"],
        "expert": [f"block.experts.0.{a}.{b}" for a in ("gate", "up") for b in ("weight", "bias")],
    }
    assert {group["weight_decay"] for group in groups} == {0.1}


def test_norms_and_biases_can_be_exempt_from_decay():
    for group in pm.create_param_groups(model(), 0.1, exempt_norms_and_biases=True):
        for each in group["params"]:
            exempt = each.name.endswith("bias") or each.name.startswith(("ln", "rms"))
            assert group["weight_decay"] == (0 if exempt else 0.1), each.name


def two_groups(clip, kind=paddle.optimizer.SGD, **second):
    weights = parameter([3]), parameter([4])
    groups = [{"params": [weights[0]]}, {"params": [weights[1]], **second}]
    return weights, kind(1.0, parameters=groups, grad_clip=clip)


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("given_first", [True, False])
def test_attach_clips_all_groups_by_one_norm(kind, given_first):
    clip = pm.ClipGradByGlobalNorm(1)
    weights, optimizer = two_groups(clip if given_first else None, kind)
    assert clip.attach(clip.attach(optimizer)) is optimizer
    for scale in (1, 2):
        for weight, size in zip(weights, (3, 4), strict=True):
            set_gradient(weight, [size * scale])
        optimizer.step()
        assert clip.last_norm == 5 * scale
        assert [values(each.grad)[0] for each in weights] == pytest.approx([0.6, 0.8])


def test_attach_skips_all_groups_together():
    clip = pm.ClipGradByGlobalNorm(1)
    weights, optimizer = two_groups(clip)
    set_gradient(weights[1], [np.nan])
    with pytest.warns(RuntimeWarning, match="skipped"):
        clip.attach(optimizer).step()
    assert [values(each)[0] for each in weights] == [0, 0] and clip.skipped_steps == 1


def test_attach_leaves_a_groups_own_clip_and_refuses_another_optimizers():
    clip = pm.ClipGradByGlobalNorm(1)
    weights, optimizer = two_groups(clip, grad_clip=paddle.nn.ClipGradByValue(2))
    clip.attach(optimizer).step()
    assert [values(each)[0] for each in weights] == pytest.approx([-1, -2])
    with pytest.raises(ValueError, match="already has another grad_clip"):
        pm.ClipGradByGlobalNorm(1).attach(optimizer)


def test_without_attach_it_warns_once_and_is_still_right():
    weights, optimizer = two_groups(pm.ClipGradByGlobalNorm(1))
    with pytest.warns(UserWarning, match=r"clip\.attach\(optimizer\)") as caught:
        optimizer.step()
        assert [values(each)[0] for each in weights] == pytest.approx([-0.6, -0.8])
        optimizer.step()
    assert len([each for each in caught if "attach" in str(each.message)]) == 1


def test_a_group_added_after_attach_shares_the_norm():
    first, second = parameter([3]), parameter([4])
    optimizer = pm.ClipGradByGlobalNorm(1).attach(paddle.optimizer.SGD(1.0, [{"params": [first]}]))
    optimizer._add_param_group({"params": [second]})
    optimizer.step()
    assert [first.item(), second.item()] == pytest.approx([-0.6, -0.8])

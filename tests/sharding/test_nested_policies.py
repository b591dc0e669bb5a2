import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe import sharding
from paddle_moe.sharding import ModulePolicyDescription
from paddle_moe.sharding import SubModuleReplacementDescription as Replace
from support.models import ids, randomise, tiny_gpt2
from support.tensors import values

pytestmark = pytest.mark.ranks(2)


class Heads(nn.Layer):
    def __init__(self, count):
        super().__init__()
        self.count, self.up, self.down = count, nn.Linear(8, 4 * count), nn.Linear(4 * count, 8)

    def forward(self, x):
        heads = self.up(x).reshape([len(x), self.count, 4])
        return self.down(nn.functional.softmax(heads).flatten(1))


@sharding.register_policy(Heads)
class HeadsPolicy(sharding.Policy):
    def module_policy(self):
        layers = [
            Replace("up", sharding.ColumnParallelLinear, {"granularity": 4}),
            Replace("down", sharding.RowParallelLinear, {"granularity": 4}),
        ]
        own = {"count": self.model.count // self.layout.tp}
        return {Heads: ModulePolicyDescription(own, {}, layers)}

    def postprocess(self):
        self.model.finished = True


def in_a_row(heads, layout):
    return nn.Sequential(heads.up, heads.down)


def policy_of(descriptions):
    class Outer(sharding.Policy):
        def module_policy(self):
            return descriptions

    return Outer


@pytest.mark.parametrize("policy", [None, policy_of({})], ids=["no policy", "a policy"])
@pytest.mark.parametrize("has_moe", [False, True])
def test_each_nested_layer_follows_its_own_policy(policy, has_moe):
    model = nn.Sequential(Heads(2), nn.Sequential(Heads(6)))
    if has_moe:
        model.append(pm.MoELayer(8, 8, 2, 1))
    x = paddle.eye(3, 8)
    expected = values(randomise(model)(x))
    pm.shard_model(model, pm.Layout(tp=2), policy)
    found = [(e.count, e.up.weight.shape, e.finished) for e in (model[0], model[1][0])]
    assert found == [(1, [8, 4], True), (3, [8, 12], True)]
    np.testing.assert_allclose(values(model(x)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("descriptions", "width"),
    [
        ({Heads: ModulePolicyDescription()}, 8),
        ({nn.Sequential: ModulePolicyDescription({}, {}, [Replace("0", in_a_row)])}, 8),
        ({nn.Layer: ModulePolicyDescription()}, 4),
    ],
    ids=["describes it", "replaces it", "describes a base"],
)
def test_when_an_outer_policy_takes_precedence(descriptions, width):
    heads = Heads(2)
    pm.shard_model(nn.Sequential(heads), pm.Layout(tp=2), policy_of(descriptions))
    assert heads.up.weight.shape == [8, width]


def test_one_of_our_models_inside_a_users():
    model = nn.LayerDict({"inner": tiny_gpt2()})
    expected = model["inner"](ids(), labels=ids()).loss.item()
    with pytest.raises(ValueError, match="would split inner.* but not the LayerDict around it"):
        pm.shard_model(model, pm.Layout(pp=2))
    pm.shard_model(model, pm.Layout(tp=2))
    assert isinstance(model["inner"].lm_head, sharding.VocabParallelHead)
    assert model["inner"](ids(), labels=ids()).loss.item() == pytest.approx(expected, rel=1e-5)

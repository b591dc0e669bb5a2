import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe import sharding
from paddle_moe.sharding import ModulePolicyDescription, SubModuleReplacementDescription
from support.models import assert_close, randomise, state_bits, whole_gradients
from support.ranks import on_every_rank
from support.tensors import tensor, values

two = pytest.mark.ranks(2)


@two
def test_fused_parts_are_cut_separately():
    linear, layout = nn.Linear(1, 6), pm.Layout(tp=2)
    linear.weight.set_value(tensor([[1, 2, 3, 4, 5, 6]]))
    column = sharding.ColumnParallelLinear(linear, layout, parts=3)
    assert column.weight.tolist() == [[[1, 3, 5]], [[2, 4, 6]]][layout.tp_rank]
    assert (
        column.weight.is_distributed
        and column.bias.is_distributed
        and not linear.weight.is_distributed
    )


@pytest.mark.parametrize("tp", [pytest.param(tp, marks=pytest.mark.ranks(tp)) for tp in (2, 4)])
def test_padding_does_not_change_the_loss(tp):
    layout, embedding = pm.Layout(tp=tp), nn.Embedding(3, 2)
    head = sharding.VocabParallelHead(embedding, layout)
    logits = head(paddle.zeros([2, 2]))
    loss = sharding.VocabParallelCrossEntropy(3, layout)(logits, paddle.to_tensor([2, -100]))
    assert loss.tolist() == pytest.approx([np.log(3), 0])
    assert (logits.shape, head.gather(logits).shape) == ([2, 4 // tp], [2, 3])
    with pytest.raises(ValueError, match="hold 3, outside the vocabulary of 3"):
        sharding.VocabParallelEmbedding(embedding, layout)(paddle.to_tensor([3]))


@two
@pytest.mark.parametrize("seeded_alike", [True, False])
def test_dropout_masks(seeded_alike):
    paddle.seed(0 if seeded_alike else dist.get_rank())
    for split in (True, False):
        dropout = sharding.ParallelDropout(nn.Dropout(0.25), pm.Layout(tp=2), split=split)
        first, second = map(np.array, on_every_rank(dropout(paddle.ones([100, 100])).tolist()))
        assert np.unique(first) == pytest.approx([0, 4 / 3]) and first.mean() == pytest.approx(
            1, abs=0.03
        )
        assert (first == second).mean() == (pytest.approx(0.625, abs=0.03) if split else 1)
        dropout.eval()
        assert dropout(paddle.ones([9])).tolist() == [1] * 9


class Scaled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 96), nn.Linear(96, 4)
        self.scale, self.width = self.create_parameter([96]), 96

    def forward(self, x):
        return self.down(paddle.tanh(self.up(x)) * self.scale.reshape([self.width]))


class ScaledPolicy(sharding.Policy):
    def __init__(self, *more):
        self.more = [SubModuleReplacementDescription(*each) for each in more]

    def module_policy(self):
        width = pm.sharded_intermediate_dim(96, self.layout.tp, self.layout.tp_rank)
        replacements = [
            SubModuleReplacementDescription("up", sharding.ColumnParallelLinear),
            SubModuleReplacementDescription("down", sharding.RowParallelLinear),
        ]
        cuts = {"scale": sharding.split_parameter}
        return {Scaled: ModulePolicyDescription({"width": width}, cuts, replacements + self.more)}

    def postprocess(self):
        self.model.finished = True


@two
def test_a_policy_with_all_three_kinds_of_replacement_and_uneven_shards(random):
    x = tensor(random.normal(size=(5, 4)))

    def gradients(layout):
        model = randomise(nn.Sequential(Scaled(), Scaled()))
        model(x).sum().backward()  # gradients of the old shapes must not get in the way
        before = model.parameters()
        assert pm.shard_model(model, layout, ScaledPolicy()).finished
        assert list(map(id, model.parameters())) == list(map(id, before))
        model.clear_gradients()
        (model(x) ** 2).mean().backward()
        return model[0].width, whole_gradients(model, layout)

    (width, sharded), (_, whole) = gradients(pm.Layout(tp=2)), gradients(pm.Layout())
    assert width == [64, 32][dist.get_rank()]
    assert_close(sharded, whole)


@two
def test_ranks_that_were_seeded_differently_end_up_with_one_model():
    layout = pm.Layout(tp=2)
    model = pm.shard_model(randomise(Scaled(), seed=dist.get_rank()), layout, ScaledPolicy)
    assert pm.check_replicas(model, layout) == []
    assert values(model.down.bias).tolist() == values(randomise(Scaled(), 0).down.bias).tolist()


@two
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (("nowhere", sharding.RowParallelLinear), "names 'nowhere', but Scaled has nothing"),
        (
            ("other", sharding.ColumnParallelLinear, {"granularity": 5}),
            "Scaled.other: A size of 96",
        ),
        (
            ("other", sharding.RowParallelLinear),
            "Scaled.other.weight is tied .* shards in another way",
        ),
        (None, "other.weight is tied .* Replace that layer too"),
    ],
)
def test_everything_is_checked_before_the_model_is_touched(mistake, message):
    model = Scaled()
    model.other = nn.Linear(4, 96)
    model.other.weight = model.up.weight
    before = state_bits(model.state_dict())
    with pytest.raises(ValueError, match=message):
        pm.shard_model(model, pm.Layout(tp=2), ScaledPolicy(*filter(None, [mistake])))
    assert state_bits(model.state_dict()) == before
    assert type(model.up) is nn.Linear and model.width == 96 and not model.up.weight.is_distributed


def test_policies_are_found_by_class():
    class Own(Scaled):
        pass

    class Derived(Own):
        pass

    with pytest.raises(ValueError, match="No policy is registered for Derived"):
        pm.shard_model(Derived(), pm.Layout())
    sharding.register_policy(Own)(ScaledPolicy)
    model = pm.shard_model(Derived(), pm.Layout())
    assert isinstance(model.up, sharding.ColumnParallelLinear)
    with pytest.raises(ValueError, match="sharded already"):
        pm.shard_model(model, pm.Layout())


class LoRALinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.lora_A, self.lora_B = self.create_parameter([inputs, 2]), nn.Linear(2, outputs)


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_that_would_lose_weights_is_refused():
    model = Scaled()
    model.up = LoRALinear(4, 96)
    with pytest.raises(ValueError, match=r"up is a LoRALinear.* lose its lora_A, lora_B\.weight"):
        pm.shard_model(model, pm.Layout(), ScaledPolicy)
    assert type(model.up) is LoRALinear and type(model.down) is nn.Linear


@pytest.mark.parametrize("own", ["forward", "hook"])
def test_a_layer_that_would_lose_its_maths_is_refused(own):
    model = Scaled()
    if own == "forward":
        model.up = ScaledLinear(4, 96)
    else:
        model.up.register_forward_post_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="neither its own forward nor its hooks"):
        pm.shard_model(model, pm.Layout(), ScaledPolicy)


def test_a_replacement_of_the_users_may_hold_the_weights_in_its_own_way():
    def nested(linear, layout):
        return nn.Sequential(sharding.ColumnParallelLinear(linear, layout))

    model = Scaled()
    model.other = nn.Linear(4, 96)
    early = paddle.optimizer.SGD(0.1, model.parameters())
    pm.shard_model(model, pm.Layout(), ScaledPolicy(("other", nested)))
    with pytest.raises(RuntimeError, match=r"made before shard_model.*'other\.0\.weight'"):
        early.step()


@two
@pytest.mark.parametrize("optimizers", [paddle.optimizer, pm.optimizer], ids=["stock", "fused"])
def test_an_optimizer_that_has_stepped_goes_on_with_the_shards(random, optimizers):
    x = tensor(random.normal(size=(5, 4)))

    def trained(layout):
        model = randomise(Scaled())
        optimizer = optimizers.AdamW(0.1, epsilon=0.1, parameters=model.parameters())
        for step in range(3):
            if step == 1:
                pm.shard_model(model, layout, ScaledPolicy)
            (model(x) ** 2).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return pm.gather_state_dict(model, layout)

    assert_close(trained(pm.Layout(tp=2)), trained(pm.Layout()))


@pytest.mark.ranks(2)
def test_a_linear_is_an_untied_head():
    layout, whole = pm.Layout(tp=2), randomise(nn.Linear(4, 5))
    head, x, labels = (
        sharding.VocabParallelHead(whole, layout),
        paddle.eye(3, 4),
        paddle.arange(2, 5),
    )
    np.testing.assert_allclose(values(head.gather(head(x))), values(whole(x)), atol=1e-6)
    sharding.VocabParallelCrossEntropy(5, layout)(head(x), labels).mean().backward()
    nn.functional.cross_entropy(whole(x), labels).backward()
    assert head.weight.shape == [4, 3]
    assert_close(whole_gradients(head, layout), {k: v.grad for k, v in whole.state_dict().items()})

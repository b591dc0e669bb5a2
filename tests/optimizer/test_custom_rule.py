"""All that a new rule takes: this file."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.optimizer.fused import FusedOptimizer
from paddle_moe.optimizer.update_rules import Field, Granularity, Rule
from support.ranks import mine
from support.tensors import parameter, set_gradient, tensor, values


class Averaging(Rule):
    """Steps by the mean of all gradients so far, times a group's `gain`."""

    fields = (Field("total"), Field("count", is_scalar=True))

    def apply(self, weight, gradient, state, rate, option):
        state["total"].add_(gradient)
        state["count"].add_(paddle.ones_like(state["count"]))
        weight.subtract_(
            rate * (option("gain") or 1) * self.shaped(state["total"]) / state["count"]
        )

    def shaped(self, total):
        return total


class Centring(Averaging):
    granularity = Granularity.TENSOR

    def shaped(self, total):
        return total - total.mean()


class Optimizer(FusedOptimizer):
    def __init__(self, rule, *arguments, **options):
        self.rule = rule
        super().__init__(*arguments, **options)

    def make_rule(self, option):
        return self.rule


SHAPES, LIMIT, STEPS = [(20, 21), (130,)], 20.0, 4
GRADIENTS = [
    [
        np.random.default_rng([step, n]).integers(-4, 5, (2, *shape))
        for n, shape in enumerate(SHAPES)
    ]
    for step in range(STEPS)
]


def in_numpy(rule):
    weights, totals = ([np.zeros(shape) for shape in SHAPES] for _ in range(2))
    for count, both in enumerate(GRADIENTS, 1):
        means = [each.mean(0) for each in both]
        factor = LIMIT / np.sqrt(sum(np.sum(each**2) for each in means))
        for weight, total, mean, scale in zip(weights, totals, means, (1, 0.5 * 3), strict=True):
            total += factor * mean
            weight -= 0.1 * scale * rule.shaped(total) / count
    return weights


def job(rule, dtype, sharding):
    model = nn.ParameterList(parameter(None, dtype, weight=np.zeros(shape)) for shape in SHAPES)
    groups = [{"params": [model[0]]}, {"params": [model[1]], "learning_rate": 0.5, "gain": 3}]
    inner = Optimizer(rule, 0.1, groups, grad_clip=pm.ClipGradByGlobalNorm(LIMIT))
    return model, inner, pm.optimizer.DistributedOptimizer(inner, pm.Layout(sharding=sharding))


def train(model, optimizer, steps):
    for step in steps:
        gradients = [tensor(mine(*each)).astype(model[0].dtype) for each in GRADIENTS[step]]
        paddle.autograd.backward([each.clone() for each in model], gradients)
        optimizer.step()
        optimizer.clear_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rule", [Averaging(), Centring()], ids=["by element", "by tensor"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 2**-8)])
@pytest.mark.parametrize("shardings", [(2, 1), (1, 2)], ids=str)
def test_groups_zero_and_checkpoints(shared_path, rule, dtype, tolerance, shardings):
    model, inner, optimizer = job(rule, dtype, shardings[0])
    train(model, optimizer, range(2))
    kept = sum(each.size for name, each in inner.state_dict().items() if "total" in name)
    assert (kept < 550) == (shardings[0] == 2 and type(rule) is Averaging)
    pm.save_checkpoint(shared_path, model, optimizer, pm.Layout(sharding=shardings[0]))
    model, _, optimizer = job(rule, dtype, shardings[1])
    pm.load_checkpoint(shared_path, model, optimizer, pm.Layout(sharding=shardings[1]))
    train(model, optimizer, range(2, STEPS))
    for weight, expected in zip(model, in_numpy(rule), strict=True):
        np.testing.assert_allclose(values(weight), expected, tolerance, 1e-6)


def test_a_step_that_is_not_finite_leaves_its_state_and_the_state_dict_loads():
    weight, clip = parameter([2.0]), pm.ClipGradByGlobalNorm(9)
    first, second = (Optimizer(Averaging(), 1.0, [weight], grad_clip=clip) for _ in range(2))
    first.step()
    set_gradient(weight, [np.nan])
    with pytest.warns(RuntimeWarning, match="step skipped"):
        first.step()
    second.set_state_dict(first.state_dict())
    set_gradient(weight, [4.0])
    second.step()
    assert weight.item() == -2 - 3


def test_a_rule_for_whole_tensors_refuses_a_shard():
    with pytest.raises(NotImplementedError, match="Centring cannot step parameter 'w'"):
        Optimizer(Centring(), 1.0, [parameter([1.0], name="w", is_distributed=True)]).step()

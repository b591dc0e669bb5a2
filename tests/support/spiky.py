"""A small model whose gradients are given, have spikes, and are the same on any layout."""

import warnings

import numpy as np
import paddle

import paddle_moe as pm
from paddle_moe.sharding import split_parameter
from paddle_moe.sharding.gather import known_shard
from support.models import randomise
from support.rules import Reference
from support.tensors import backward, parameter, values


def make_model(layout):
    """Its experts are of a size at which ZeRO's slices end in the middle of them."""
    model = paddle.nn.Layer()
    model.dense, model.late = parameter(weight=np.zeros(90)), parameter(weight=np.zeros(3))
    model.split = split_parameter(parameter(weight=np.zeros((5, 64))), layout)
    model.moe = pm.shard_model(randomise(pm.MoELayer(7, 12, num_experts=4)), layout)
    for each in model.parameters():
        each.set_value(np.zeros(each.shape, "float32"))
    return model


def whole_gradients(shapes, step):
    """Every ninth step has a spike, in a tensor, an expert or all. One expert idles at times."""
    random, found = np.random.default_rng(step), {}
    for name, shape in shapes.items():
        found[name] = random.normal(size=shape).astype("float32") * (step > 11 or name != "late")
    found["moe.experts.w1"][3] *= step % 4 > 0
    if step % 9 == 8:
        targets = [found["moe.experts.w2"][step % 4], found["split"]]
        for each in [[targets[0]], [targets[1]], found.values()][step // 9 % 3]:
            each *= 30
    return found


def shapes_of(model, layout):
    return {n: known_shard(n, p, layout).whole_shape for n, p in model.named_parameters()}


class Job:
    """SGD at rate 1 from weights of 0, so that a weight is minus the sum of what was applied."""

    def __init__(self, layout, rules, way="fused", clip_norm=np.inf, **options):
        self.layout, self.model = layout, make_model(layout)
        self.shapes, self.is_wrapped = shapes_of(self.model, layout), way == "wrapped"
        self.clip = pm.ClipGradByGlobalNorm(clip_norm, layout=layout, adaptive=rules, **options)
        every = self.model.parameters()
        groups = [{"params": every[:2]}, {"params": every[2:]}]
        kind = paddle.optimizer.SGD if way == "stock" else pm.optimizer.SGD
        self.optimizer = self.clip.attach(kind(1.0, groups))
        if self.is_wrapped:
            self.optimizer = pm.optimizer.DistributedOptimizer(self.optimizer, layout)

    def backward(self, step):
        whole, layout = whole_gradients(self.shapes, step), self.layout
        for name, each in self.model.named_parameters():
            share = layout.dp / layout.expert_dp if "experts" in name else 1
            if whole[name].any():
                backward(each, known_shard(name, each, layout).take(whole[name]) * share)
        if not self.is_wrapped:
            pm.sync_gradients(self.model, layout)

    def run(self, steps):
        """Returns each step's last_factor."""
        factors = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is a spike")
            for step in steps:
                self.backward(step)
                self.optimizer.step()
                self.optimizer.clear_grad(set_to_zero=False)
                factors.append(self.clip.last_factor)
        return factors

    def weights(self):
        return {
            n: values(each) for n, each in pm.gather_state_dict(self.model, self.layout).items()
        }


def expected_run(shapes, rules, steps, clip_norm=np.inf, order=2):
    """The global factors and the weights."""
    reference, factors = Reference(rules, clip_norm, order), []
    weights = {name: np.zeros(shape) for name, shape in shapes.items()}
    for step in steps:
        gradients = whole_gradients(shapes, step)
        tensors = [
            pair
            for name in shapes
            for pair in (zip if "experts" in name else lambda *both: [both])(
                weights[name], gradients[name]
            )
        ]
        factor, each = reference.step(
            [np.linalg.norm(g.ravel().astype(float), order) for _, g in tensors]
        )
        for (weight, gradient), own in zip(tensors, each, strict=True):
            weight -= own * gradient
        factors.append(factor)
    return factors, weights

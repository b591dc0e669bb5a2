"""Trains a model around other people's MoE layers, and the same model in plain float64 Paddle.

A token's first features name its experts, by a margin that neither rounding nor training
closes. So each run routes alike, and the batches decide which experts are idle.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.reduce import buckets
from support.runs import TOLERANCES, Run, assert_follows
from support.tensors import tensor, values

WIDTH, INNER, EXPERTS, LIMIT = 8, 6, 4, 0.05
ADAMW = {"learning_rate": 0.01, "epsilon": 1e-3, "weight_decay": 0.1}
_ALL = (0, 1, 2, 3)
# For each step, the experts that each half of the batch may choose.
BUSY_RANKS = ((_ALL, _ALL), ((0, 1, 2),) * 2, ((0, 2), _ALL), ((1, 3), (0, 3)), (_ALL, _ALL))
IDLE_RANKS = ((_ALL, _ALL), ((0, 1, 2),) * 2, ((0, 1), _ALL), ((2, 3), (2, 3)), (_ALL, _ALL))


class Kind(NamedTuple):
    """Says what a MoE layer computes, and what it calls its weights."""

    gate: str
    gate_bias: str | None
    scores: Callable  # from the gate's logits
    expert_shapes: tuple
    expert: Callable  # of tokens, and of the weights in that order
    top_k: int = 2
    choices: tuple = IDLE_RANKS


class Model(nn.Layer):
    def __init__(self, make_layer):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.layers = nn.LayerList([make_layer(), make_layer()])

    def forward(self, x):
        x = x + self.first(x)
        for layer in self.layers:
            mixed = layer(x.clone())  # Paddle's reshapes its input in place
            x = x + 0.25 * (mixed[0] if isinstance(mixed, tuple) else mixed).astype(x.dtype)
        return x


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "ELEMENTS", 100)


def _rounded(array):
    return values(tensor(array, "bfloat16"))


@functools.cache
def start_of(kind):
    """The first weights, by the names of a model that has all experts."""
    random = np.random.default_rng(0)
    start = {"first.weight": random.normal(0, 0.03, (WIDTH, WIDTH))}
    for layer in ("layers.0", "layers.1"):
        start[f"{layer}.{kind.gate}"] = np.eye(WIDTH, EXPERTS) / 2
        if kind.gate_bias:
            start[f"{layer}.{kind.gate_bias}"] = random.normal(0, 0.03, EXPERTS)
        for number in range(EXPERTS):
            for name, shape in kind.expert_shapes:
                start[f"{layer}.experts.{number}.{name}"] = random.normal(0, 0.2, shape)
    return {name: _rounded(each) for name, each in start.items()}


def batch_of(kind, step):
    """Inputs and targets of `[4, 6, WIDTH]`, and for each token which experts it asks for."""
    random = np.random.default_rng(step)
    x, target = random.normal(0, 1, (2, 4, 6, WIDTH))
    asks = np.zeros((4, 6, EXPERTS), bool)
    for row, column in np.ndindex(4, 6):
        allowed = kind.choices[step][row // 2]
        asks[row, column, random.choice(allowed, kind.top_k, replace=False)] = True
    x[..., :EXPERTS] = 0.1 * x[..., :EXPERTS] + 2 * asks
    return _rounded(x), _rounded(x + 0.5 * target), asks.reshape(-1, EXPERTS)


def _plain_forward(kind, weights, x, asks):
    x = x + x @ weights["first.weight"]
    for layer in ("layers.0", "layers.1"):
        logits = x @ weights[f"{layer}.{kind.gate}"] + weights.get(f"{layer}.{kind.gate_bias}", 0)
        best_of_the_rest = np.sort(logits.numpy())[:, -kind.top_k - 1, None]
        assert ((logits.numpy() > best_of_the_rest + 0.1) == asks).all()
        gates, mixed = kind.scores(logits) * tensor(asks, "float64"), 0
        for number in np.flatnonzero(asks.any(0)).tolist():
            own = [weights[f"{layer}.experts.{number}.{name}"] for name, _ in kind.expert_shapes]
            mixed = mixed + gates[:, number : number + 1] * kind.expert(x, *own)
        x = x + 0.25 * mixed
    return x


@functools.cache
def reference(kind):
    """The run under Paddle's own AdamW and clip, and each step's gradient norms by name."""
    weights = {}
    for name, each in start_of(kind).items():
        weights[name] = paddle.create_parameter(each.shape, "float64")
        weights[name].set_value(each)
    clip = nn.ClipGradByGlobalNorm(LIMIT)
    optimizer = paddle.optimizer.AdamW(parameters=list(weights.values()), grad_clip=clip, **ADAMW)
    by_name = []
    for step in range(len(kind.choices)):
        *pair, asks = batch_of(kind, step)
        x, target = (tensor(each.reshape(-1, WIDTH), "float64") for each in pair)
        (_plain_forward(kind, weights, x, asks) - target).square().mean().backward()
        by_name.append(
            {n: 0 if p.grad is None else np.linalg.norm(values(p.grad)) for n, p in weights.items()}
        )
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    norms = [np.linalg.norm(list(each.values())) for each in by_name]
    assert min(norms) > LIMIT and 0 in by_name[1].values()
    return Run(norms, {name: values(each) for name, each in weights.items()}), by_name


class Job:
    """Declares a model's experts and trains it, under DataParallel if `wraps`."""

    def __init__(self, kind, model, layout, dtype="float32", wraps=False):
        self.kind, self.model, self.layout, self.dtype = kind, model, layout, dtype
        self.wraps, self.norms = wraps, []
        self._set_start()
        if dtype != "float32":
            paddle.amp.decorate(model, level="O2", dtype=dtype)
        for layer in model.layers:
            pm.sharding.declare_experts(layer.experts, layout)
        self.clip = pm.ClipGradByGlobalNorm(LIMIT, layout=layout, verify=True)
        self.optimizer = pm.optimizer.AdamW(
            parameters=model.parameters(), grad_clip=self.clip, multi_precision=True, **ADAMW
        )
        self.forward = paddle.DataParallel(model, group=layout.dp_group) if wraps else model
        if not wraps:
            self.optimizer = pm.optimizer.DistributedOptimizer(self.optimizer, layout)

    def _set_start(self):
        start, each = start_of(self.kind), EXPERTS // self.layout.ep
        for name, parameter in self.model.named_parameters():
            words = name.split(".")
            if "experts" in words:
                words[3] = str(self.layout.ep_rank * each + int(words[3]) % each)
            parameter.set_value(tensor(start[".".join(words)]))

    def backward(self, step):
        own = [np.split(each, self.layout.dp) for each in batch_of(self.kind, step)[:2]]
        x, target = (each[self.layout.dp_rank] for each in own)
        result = self.forward(tensor(x, self.dtype)).astype("float32")
        (result - tensor(target)).square().mean().backward()

    def train(self, steps=range(5), by_name=True):
        """With `by_name`, checks every parameter's gradient norm on the way."""
        for step in steps:
            self.backward(step)
            if self.wraps:
                pm.sync_gradients(self.model, self.layout)
            self.optimizer.step()
            if by_name:
                found = pm.gradient_norms(self.model.named_parameters(), self.layout)
                wanted = reference(self.kind)[1][step]
                assert found == pytest.approx(wanted, rel=TOLERANCES[self.dtype][1]), (step, found)
            self.optimizer.clear_grad(set_to_zero=False)
            self.norms.append(self.clip.last_norm)
        return self

    def assert_follows_the_reference(self):
        gathered = pm.gather_state_dict(self.model, self.layout)
        assert gathered.keys() == start_of(self.kind).keys()
        run = Run(self.norms, {name: values(each) for name, each in gathered.items()})
        assert_follows(run, reference(self.kind)[0], start_of(self.kind), self.dtype)

    def save(self, folder):
        pm.save_checkpoint(folder, self.model, self.optimizer, extras={"norms": self.norms})

    def finish_from(self, folder):
        self.norms = pm.load_checkpoint(folder, self.model, self.optimizer)["norms"]
        return self.train(range(len(self.norms), len(self.kind.choices)))

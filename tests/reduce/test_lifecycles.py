"""Random things that users do between two steps, on real ranks and in NumPy."""

import contextlib
import os

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.reduce import buckets, gradient_view
from support.tensors import parameter, tensor, values

SEEDS = int(os.environ.get("PADDLE_MOE_TEST_SEEDS", "8"))
SIZES, EXPERTS, RATE = (400, 400, 130, 700, 64), (1, 2), 0.25
EDITS = {
    "double": (lambda g, new: 2 * g, lambda p, g, new: g.scale_(2)),
    "negate": (lambda g, new: -g, lambda p, g, new: pm.ops.scale_([g], -1)),
    "reverse": (lambda g, new: g[::-1], lambda p, g, new: g.set_value(g.numpy()[::-1].copy())),
    "copy": (lambda g, new: new, lambda p, g, new: g.copy_(new.astype(g.dtype), True)),
    "assign": (lambda g, new: new, lambda p, g, new: setattr(p, "grad", new)),
}


class Run:
    """Every rank draws the same actions, follows all ranks in NumPy, and does its own in Paddle."""

    def __init__(self, seed, layout, dtype, overlap):
        self.random, self.layout = np.random.default_rng(seed), layout
        self.dtype, self.overlap = dtype, overlap
        self.decay = 0.5 if dtype == "float32" else 0.0  # without it, bfloat16 stays exact
        self.ranks, self.log, self.retired = range(layout.world_size), [], []
        self.weights = [[np.ones(size) for size in SIZES] for _ in self.ranks]
        self.gradients = [[None] * len(SIZES) for _ in self.ranks]
        self.fresh = set()  # the ranks and weights that backward has reached since a clearing
        self.model = nn.ParameterList(
            parameter(None, dtype, weight=np.ones(size), is_expert=n in EXPERTS)
            for n, size in enumerate(SIZES)
        )
        self.optimizer = None
        self.hand_over("wrapper")

    def some(self, items, share=0.7):
        return [each for each in items if self.random.random() < share]

    def trainable(self):
        return [n for n, each in enumerate(self.model) if not each.stop_gradient]

    def draw(self, n):
        return self.random.integers(-2, 3, SIZES[n]).astype(float)

    def own_backward(self, given, fails_at=None):
        def fail(_):
            raise ArithmeticError("A bad batch")

        outputs = [self.model[n].clone() for n in given]
        if fails_at is not None:
            outputs[fails_at].register_hook(fail)
        paddle.autograd.backward(outputs, [tensor(each, self.dtype) for each in given.values()])

    def accumulate(self, share=0.8):
        is_held = self.random.random() < 0.3 and self.is_wrapped
        for rank in self.ranks:
            given = {n: self.draw(n) for n in self.some(self.trainable(), share)}
            for n, each in given.items():
                old = self.gradients[rank][n]
                self.gradients[rank][n] = each if old is None else old + each
                self.fresh.add((rank, n))
            if rank == self.layout.rank and given:
                with self.optimizer.no_sync() if is_held else contextlib.nullcontext():
                    self.own_backward(given)

    def fail(self):
        rank, given = self.random.choice(self.ranks), {n: self.draw(n) for n in self.trainable()}
        fails_at = self.random.integers(len(given))
        if rank == self.layout.rank:
            with pytest.raises((ArithmeticError, OSError), match="A bad batch"):
                self.own_backward(given, fails_at)
        self.clear([rank], set_to_zero=False)

    def clear(self, ranks=None, set_to_zero=None):
        by_model, zeroes = self.random.random(2) < 0.5
        zeroes = bool(zeroes) if set_to_zero is None else set_to_zero
        for rank in self.some(self.ranks, 0.5) if ranks is None else ranks:
            for n in self.trainable():
                old = self.gradients[rank][n]
                self.gradients[rank][n] = 0 * old if zeroes and old is not None else None
                self.fresh.discard((rank, n))
            if rank == self.layout.rank:
                (self.model.clear_gradients if by_model else self.optimizer.clear_grad)(zeroes)

    def edit(self):
        in_numpy, in_paddle = EDITS[self.random.choice(list(EDITS))]
        for rank, n in self.some(sorted(self.fresh), 0.3):
            new = self.draw(n)
            self.gradients[rank][n] = in_numpy(self.gradients[rank][n], new)
            if rank == self.layout.rank:
                own = self.model[n]
                gradient = own.grad if getattr(own, "main_grad", None) is None else own.main_grad
                with paddle.no_grad():
                    in_paddle(own, gradient, tensor(new, self.dtype))

    def freeze_or_thaw(self):
        own = self.model[n := int(self.random.integers(1, len(SIZES)))]
        own.clear_gradient(False)
        own.stop_gradient = not own.stop_gradient
        for rank in self.ranks:
            self.gradients[rank][n] = None
            self.fresh.discard((rank, n))

    def hand_over(self, kind=None):
        kinds = ["wrapper", "wrapper", "ours", "stock" if self.dtype == "float32" else "ours"]
        kind = kind or self.random.choice(kinds)
        if self.random.random() < 0.5:
            self.retired.append(self.optimizer)
        package = paddle if kind == "stock" else pm
        new = package.optimizer.SGD(RATE, self.model.parameters(), weight_decay=self.decay)
        self.is_wrapped = kind == "wrapper"
        if self.is_wrapped:
            new = pm.optimizer.DistributedOptimizer(new, self.layout, overlap=self.overlap)
        self.optimizer = new
        self.weights = [[self.rounded(each) for each in own] for own in self.weights]

    def rounded(self, array):
        return values(tensor(array, self.dtype))

    def step(self):
        means = [[self.mean(rank, n) for n in range(len(SIZES))] for rank in self.ranks]
        for rank, n in np.ndindex(len(self.ranks), len(SIZES)):
            if (mean := means[rank][n]) is not None:
                weight = self.weights[rank][n]
                self.weights[rank][n] = weight - RATE * (mean + self.decay * weight)
                self.gradients[rank][n] = mean * self.layout.dp / len(self.peers(rank, n))
        if not self.is_wrapped:
            pm.sync_gradients(self.model, self.layout)
        self.optimizer.step()
        self.fresh.clear()
        for n, (own, expected) in enumerate(
            zip(self.model, self.weights[self.layout.rank], strict=True)
        ):
            message = f"Weight {n} after {self.log}"
            np.testing.assert_allclose(
                values(own), self.rounded(expected), 0, 1e-5, err_msg=message
            )

    def peers(self, rank, n):
        return self.ranks[rank % self.layout.ep :: self.layout.ep] if n in EXPERTS else self.ranks

    def mean(self, rank, n):
        own = [self.gradients[peer][n] for peer in self.peers(rank, n)]
        own = [each for each in own if each is not None]
        return sum(own) / self.layout.dp if own else None

    def play(self, steps):
        actions = [
            self.accumulate,
            self.clear,
            self.edit,
            self.fail,
            self.freeze_or_thaw,
            self.hand_over,
        ]
        for _ in range(steps):
            self.accumulate(self.random.choice([0.6, 1]))
            count = self.random.choice([0, 0, 1, 2, 4])
            for index in self.random.choice(6, count, p=[0.25, 0.2, 0.3, 0.1, 0.07, 0.08]):
                self.log.append(actions[index].__name__)
                actions[index]()
            self.log.append("step")
            self.step()
            if self.random.random() < 0.15:  # without clearing
                self.log.append("more")
                self.accumulate(1)
                self.step()
            self.clear(self.ranks)


def on(ranks, degrees, back_end, *, dtype="float32"):
    marks = [pytest.mark.ranks(ranks), *[pytest.mark.fake_gpu] * (back_end != "gloo")]
    name = f"{degrees} on {ranks}, {back_end}, {dtype}"
    return pytest.param(degrees, dtype, back_end == "overlap", marks=marks, id=name)


TWO = [{}, {"sharding": 2}, {"ep": 2, "sharding": 2}]
FOUR = [{"sharding": 2}, {"ep": 2, "sharding": 4}]
BACK_ENDS = ["gloo", "NCCL", "overlap"]


@pytest.mark.parametrize(
    ("degrees", "dtype", "overlap"),
    [
        *(on(2, degrees, back_end) for degrees in TWO for back_end in BACK_ENDS),
        *(on(2, d, back_end, dtype="bfloat16") for d in TWO for back_end in BACK_ENDS[1:]),
        *(on(4, degrees, "overlap") for degrees in FOUR),
    ],
)
def test_any_lifecycle_gives_what_numpy_does(degrees, dtype, overlap, monkeypatch):
    monkeypatch.setattr(buckets, "ELEMENTS", 600 if overlap else 150)
    monkeypatch.setattr(gradient_view, "_LARGE", 300)
    layout = pm.Layout(**degrees)
    for seed in range(SEEDS // layout.world_size):
        Run(seed, layout, dtype, overlap).play(12)

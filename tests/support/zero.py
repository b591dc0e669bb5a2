"""For tests of DistributedOptimizer."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_moe as pm
from paddle_moe.comm import collectives
from paddle_moe.reduce import buckets
from support.ranks import mine
from support.tensors import parameter, tensor, values

ONES = np.ones(400)


def distributed(parameters, layout, kind="SGD", rate=1.0, clip=None, grad_dtype=None, **options):
    inner = getattr(pm.optimizer, kind)(rate, parameters=parameters, grad_clip=clip, **options)
    return pm.optimizer.DistributedOptimizer(inner, layout, grad_dtype=grad_dtype)


_OVERLAPPING = pytest.param("overlapping", marks=pytest.mark.fake_gpu)


@pytest.fixture(params=["at the step", _OVERLAPPING])
def timing(request, monkeypatch):
    """Small buckets: on gloo, and on NCCL, where they start during backward."""
    monkeypatch.setattr(buckets, "ELEMENTS", 600 if request.param == "overlapping" else 150)
    monkeypatch.setattr(collectives, "_LARGE_ON_GLOO", 256)
    return request.param


class Job:
    """Zeros under SGD at rate 1, so that each ends as minus its summed mean gradients."""

    def __init__(self, layout, dtype="float32", wrap=None, **options):
        self.layout = layout
        own = [parameter(None, dtype, weight=0 * ONES, is_expert=n == 1) for n in range(4)]
        self.model = nn.ParameterList(own)
        if wrap:
            wrap(self.model)
        self.optimizer = distributed(own, layout, **options)
        self.dtype = dtype
        for _ in range(2):  # after which buckets may start early
            self.backward(0)
            self.step()

    def backward(self, size, which=range(4)):
        """A gradient whose mean over the ranks is `size`, and for an expert on ep 2, half of it."""
        size = size if self.layout.ep > 1 else size * mine(0.5, 1.5)
        own = [self.model[n] for n in which]
        paddle.autograd.backward(
            [p.clone() for p in own], [tensor(size * ONES, self.dtype) for _ in own]
        )

    def step(self):
        self.optimizer.step()
        self.optimizer.clear_grad()

    def moved(self):
        [found] = {tuple(-values(each)[at] for each in self.model) for at in range(ONES.size)}
        return [found[0], found[1] * self.layout.ep, *found[2:]]


on_both_back_ends = pytest.mark.parametrize(
    "back_end",
    [
        pytest.param("gloo", marks=pytest.mark.ranks(2)),
        pytest.param("NCCL", marks=[pytest.mark.ranks(2), pytest.mark.fake_gpu]),
    ],
)

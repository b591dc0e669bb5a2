"""For tests of DistributedOptimizer."""

import pytest

import paddle_moe as pm
from paddle_moe.parallel import buckets, collectives, overlap


def distributed(parameters, layout, kind="SGD", rate=1.0, clip=None, grad_dtype=None, **options):
    inner = getattr(pm.optimizer, kind)(rate, parameters=parameters, grad_clip=clip, **options)
    return pm.optimizer.DistributedOptimizer(inner, layout, grad_dtype=grad_dtype)


@pytest.fixture(params=["at the step", pytest.param("overlapping", marks=pytest.mark.slow)])
def timing(request, monkeypatch):
    """Small buckets, which in the second case start during backward on gloo too."""
    monkeypatch.setattr(buckets, "ELEMENTS", 600 if request.param == "overlapping" else 150)
    if request.param == "at the step":
        monkeypatch.setattr(collectives, "_LARGE_ON_GLOO", 256)
    else:
        monkeypatch.setattr(overlap, "can_overlap", lambda world: world.nranks > 1)
    return request.param

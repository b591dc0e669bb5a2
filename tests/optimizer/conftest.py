"""The layouts and jobs that DistributedOptimizer's tests share."""

import pytest

import paddle_moe as pm
from support.zero import Job


@pytest.fixture(params=[{}, {"sharding": 2}, {"ep": 2, "sharding": 2}], ids=str)
def layout(request):
    return lambda: pm.Layout(**request.param)


@pytest.fixture(
    params=[{}, {"dtype": "bfloat16", "grad_dtype": "float32"}], ids=["grad", "main_grad"]
)
def make(request, layout, timing):
    return lambda **options: Job(layout(), **request.param | options)

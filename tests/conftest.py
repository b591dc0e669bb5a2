import importlib.util
import os

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, settings

import paddle_moe as pm
from support import ranks
from support.ranks import (
    pytest_collection_modifyitems,
    pytest_pyfunc_call,
    pytest_runtest_logreport,
    shared_path,
)
from support.runs import fresh_amp_state
from support.slim_paddle import pytest_runtest_call
from support.tensors import HAS_GPU
from support.triton_kernels import interpreter
from support.zero import timing

__all__ = [
    "fresh_amp_state",
    "interpreter",
    "pytest_collection_modifyitems",
    "pytest_pyfunc_call",
    "pytest_runtest_call",
    "pytest_runtest_logreport",
    "shared_path",
    "timing",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if not (ranks.ON_NCCL and ranks.SHARED):
    paddle.set_device("cpu")

GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="no GPU")])


def pytest_runtest_setup(item):
    for name in ("paddleformers", "transformers"):
        if item.get_closest_marker(name) and not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}, which tools/test_neighbours.sh installs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("PADDLE_MOE_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped: {report.longreprtext}"
    return report


def _use(name):
    path = pm.ops.get_vector_path()
    if name == "gpu":
        paddle.set_device("gpu")
    elif name != "cpu":
        if name not in pm.ops.vector_paths():
            pytest.skip(f"this processor lacks {name}")
        pm.ops.set_vector_path(name)
    yield name
    pm.ops.set_vector_path(path)
    paddle.set_device("cpu")


@pytest.fixture(params=["avx512", "avx2", "portable", GPU])
def kernels(request):
    """Each set of kernels in turn."""
    yield from _use(request.param)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    yield from _use(request.param)


@pytest.fixture(params=[GPU])
def gpu(request):
    yield from _use(request.param)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    count = pm.get_num_threads()
    yield pm.set_num_threads
    pm.set_num_threads(count)

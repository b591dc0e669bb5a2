"""Holds GPU tests to the few of Paddle's kernels that work where Paddle has none for the GPU.

A test that can run on a GPU says so by its fixture, and one that needs Paddle's own kernels by the
mark `paddle_kernels`. Every other one fails if it reaches such a kernel, in its CPU cases too.
"""

import contextlib
from unittest import mock

import paddle
import pytest
from paddle.base import core

DEVICE_FIXTURES = {"kernels", "device", "gpu"}
# These allocate or make views, and launch nothing. cuBLAS has its own kernels.
_WORKING = {"empty", "as_strided", "slice", "strided_slice", "transpose2", "reshape2", "matmul_v2"}


@contextlib.contextmanager
def recording_kernels(working=_WORKING):
    """Yields a set, which afterwards has the names of the others that Paddle has run."""
    reached = set()

    def noting(name, launches):
        real = getattr(paddle.Tensor, name)

        def method(tensor, *given, **named):
            reached.update([name] if launches(tensor, *given, **named) else [])
            return real(tensor, *given, **named)

        return mock.patch.object(paddle.Tensor, name, method)

    core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})  # which lists operators of every type
    try:
        # These two call their kernels directly, and so are not listed.
        with (
            noting("clear_gradient", lambda _, set_to_zero=True: set_to_zero),
            noting("contiguous", lambda tensor: not tensor.is_contiguous()),
        ):
            yield reached
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
        reached.update(core.get_low_precision_op_list().keys() - working)


def claims_no_kernels(item):
    runs_on_gpu = not DEVICE_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    return runs_on_gpu and not item.get_closest_marker("paddle_kernels")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not claims_no_kernels(item):
        return (yield)
    with recording_kernels() as reached:
        result = yield
    assert not reached, f"It reaches Paddle's kernels {sorted(reached)}. Mark it paddle_kernels."
    return result

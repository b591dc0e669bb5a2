"""The experts' kernels by themselves. tests/moe/test_kernels.py has them inside the layer."""

import itertools
import re

import numpy as np
import paddle
import pytest

from paddle_moe import ops
from paddle_moe.kernels import launch
from support.tensors import tensor, values
from support.triton_kernels import compiled_for_hopper, without_pytorch

MATMULS = {"_rows_times_weights", "_weight_gradients"}
KERNELS = {*MATMULS, "_count", "_place", "_spread", "_combine", "_activate", "_bias_gradients"}


def launch_passes(dtype, activation, gated, bias, sizes):
    from paddle_moe.kernels.experts import Inputs, Passes

    count, top_k, experts, hidden, inner = sizes
    wide = inner * (1 + gated)
    shapes = [(count, hidden), (count, top_k), (experts, hidden, wide), (experts, inner, hidden)]
    shapes += [(experts, wide), (experts, hidden)] * bias
    tensors = [paddle.empty(shape, dtype) for shape in shapes]
    passes = Passes(activation, gated, Inputs._fields[: len(tensors)])
    mixed, kept = passes.forward(Inputs(*tensors), paddle.empty([count, top_k], "int64"))
    passes.backward(Inputs(*tensors), mixed, *kept)


def qwen3_with_biases():
    launch_passes("bfloat16", "silu", True, True, (16, 8, 2, 2048, 768))


def other_shapes_and_activations():
    from paddle_moe.kernels.experts import Sorting

    launch_passes("bfloat16", "silu", True, False, (16, 2, 2, 4096, 14336))  # Mixtral's
    for kind in [("gelu", True, False), ("gelu_new", False, True), ("relu", False, False)]:
        launch_passes("float16", *kind, (1, 1, 1, 72, 24))  # Triton compiles a 1 as a constant
    sorting = Sorting.of(paddle.empty([7], "int64"), 4, tile=1, fillers=2)
    sorting.combine(sorting.spread(paddle.empty([5, 1], "float32"), 1), 5, 1)


@pytest.mark.parametrize(
    "launches",
    [qwen3_with_biases, pytest.param(other_shapes_and_activations, marks=pytest.mark.slow)],
)
def test_every_kernel_compiles_for_hopper(launches):
    kernels = compiled_for_hopper(launches)
    assert {each.name for each in kernels} == KERNELS
    for each in kernels:
        assert not re.search(r"\s(atom|red)\.", each.ptx)
        assert (
            ("wgmma" in each.ptx) == ("cp.async.bulk.tensor" in each.ptx) == (each.name in MATMULS)
        )


@pytest.mark.fake_gpu
def test_tensors_that_do_not_fit_are_refused(interpreter):
    from paddle_moe.kernels.experts import Inputs, Passes

    shapes = [(2, 8), (2, 1), (1, 8, 8), (1, 8, 8)]
    inputs = Inputs(*(paddle.zeros(shape, "float16") for shape in shapes))
    for changes, message in [
        ({"w1": paddle.zeros([1, 8, 16], "float16")}, r"w1 has the shape \[1, 8, 16\]"),
        ({"tokens": paddle.zeros([2, 8])}, "Make all bf16, or all fp16"),
        ({"tokens": paddle.zeros([8, 2], "float16").T}, "strided"),
    ]:
        with pytest.raises(ValueError, match=message):
            Passes("relu", False, ()).forward(
                inputs._replace(**changes), paddle.zeros([2, 1], "int64")
            )
    with pytest.raises(ValueError, match="aligned to 16 bytes"):
        launch.descriptor(paddle.zeros([2, 12], "float16"), 16, 16)


@pytest.mark.slow
def test_the_self_check_runs_them_without_pytorch():
    printed = without_pytorch("-m", "paddle_moe", interprets=True)
    assert "Triton's kernels: in use" in printed and "kernels on cpu: ok" in printed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_on_a_gpu_every_kind_follows_float64(gpu, dtype):
    if reason := launch.obstacle(0):
        pytest.skip(reason)
    from paddle_moe.kernels import experts

    for kind in itertools.product(experts.ACTIVATIONS, [False, True], [False, True]):
        assert launch.agree(experts.comparison(dtype, *kind), experts.TOLERANCES[dtype]), kind


def test_on_a_gpu_they_run_on_the_current_stream(gpu):
    if reason := launch.obstacle(0):
        pytest.skip(reason)
    from paddle_moe.kernels.experts import Sorting

    chosen, rows = tensor([1, 0], "int64"), tensor([[1], [2]])
    Sorting.of(chosen, 2, tile=1).spread(rows, 1)  # which compiles
    ballast, stream = tensor(np.ones(1 << 28, "float32")), paddle.device.cuda.Stream()
    paddle.device.cuda.synchronize()
    with paddle.device.cuda.stream_guard(stream):
        for _ in range(400):
            ops.scale_([ballast], -1)
        ops.scale_([rows], 3)  # which a kernel on another stream would not wait for
        found = Sorting.of(chosen, 2, tile=1).spread(rows, 1)
        stream.synchronize()
    assert values(found).tolist() == [[6], [3]]

"""What only a GPU can show. The other GPU tests are the [gpu] cases of the CPU ones."""

import numpy as np
import paddle
import pytest

import paddle_moe as pm
from paddle_moe import _selfcheck, ops
from paddle_moe._paddle.runtime import current_device
from support.slim_paddle import recording_kernels
from support.tensors import pairs, parameter, tensor, values, with_state


def keep_the_gpu_busy(rounds):
    """Queues enough work for the host to get far ahead. Keep the result until it has run."""
    ballast = paddle.to_tensor(np.ones(1 << 28, "float32"))
    for _ in range(rounds):
        ops.scale_([ballast], -1)
    return ballast


def test_the_self_check_reaches_none_of_paddles_kernels(device):
    """Not even matmul, which such a Paddle has for the GPU alone."""
    place = paddle.CUDAPlace(0) if device == "gpu" else paddle.CPUPlace()
    with recording_kernels(working={"empty"}) as reached:
        assert _selfcheck.failures(place) == []
    assert not reached


def test_two_places_are_refused_by_name(gpu):
    on_gpu, on_host = tensor([3]), tensor([4], place=paddle.CPUPlace())
    with pytest.raises(ValueError, match=r"tensors\[0\] is on gpu:0, but tensors\[1\] is on cpu"):
        ops.clip_by_global_norm_([on_gpu, on_host], 1)
    assert values(on_gpu) == 3


def test_hundreds_of_steps_queued_while_gradients_come_and_go(device):
    clip, kept = pm.ClipGradByGlobalNorm(1, nonfinite="propagate"), []
    weights = [parameter(weight=[0]) for _ in range(2)]
    steps = [[tensor([3.0 * n]), tensor([4.0 * n] + [0] * n)] for n in range(1, 301)]
    ballast = keep_the_gpu_busy(100) if device == "gpu" else None
    while steps:
        first, second = steps.pop()
        clip(list(zip(weights, (first, second), strict=True)))
        kept.append(first)  # the second is freed, and its memory goes to the next table
    assert [values(each)[0] for each in kept] == pytest.approx([0.6] * 300)
    del ballast


def test_work_goes_to_the_current_stream(gpu):
    x, stream = tensor([3, 4]), paddle.device.cuda.Stream()
    ops.scale_([x], 2)
    paddle.device.cuda.synchronize()
    with paddle.device.cuda.stream_guard(stream):
        ballast = keep_the_gpu_busy(400)
        norm = ops.clip_by_global_norm_([x], 5)
        assert not stream.query()
        stream.synchronize()
    assert (values(norm), values(x).tolist()) == (10, [3, 4])
    del ballast


def test_a_cuda_graph_is_refused(gpu):
    from paddle.device.cuda.graphs import CUDAGraph

    weight = parameter([3, 4])
    optimizer = with_state("SGD", [weight], learning_rate=1.0, grad_clip=pm.ClipGradByGlobalNorm(5))
    optimizer.step()
    graph = CUDAGraph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        optimizer.step()
    graph.capture_end()
    optimizer.step()
    assert values(weight).tolist() == [-6, -8]


@pytest.mark.paddle_kernels
@pytest.mark.parametrize("offloaded", ["moment1", "gradient"])
def test_what_is_offloaded_stays_where_it_is(gpu, offloaded):
    def stepped(offload):
        weight = parameter(weight=[1, 2], main_grad=tensor([3, 4]))
        optimizer = pm.optimizer.AdamW(
            0.1, parameters=[weight], grad_clip=pm.ClipGradByGlobalNorm(1)
        )
        optimizer.step()
        held = (
            weight.main_grad
            if offloaded == "gradient"
            else optimizer._accumulators[offloaded][weight.name]
        )
        if offload:
            held.pin_memory()._share_underline_tensor_to(held)
        optimizer.step()
        assert held.place.is_cuda_pinned_place() == offload
        return [*values(weight), *values(optimizer._accumulators["moment1"][weight.name])]

    assert stepped(offload=True) == pytest.approx(stepped(offload=False))


def test_the_current_device_is_found_in_a_static_program(gpu):
    paddle.enable_static()
    try:
        assert current_device() == 0
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("call", "launches", "waits"), [("skip", 3, 1), ("propagate", 3, 0), ("step", 5, 0)]
)
def test_launches_and_syncs_under_a_profiler(gpu, call, launches, waits):
    profiler = pytest.importorskip("torch.profiler")
    weights = [parameter([1.0] * 100) for _ in range(500)]
    clip = pm.ClipGradByGlobalNorm(1, nonfinite="propagate" if call == "propagate" else "skip")
    optimizer, given = with_state("AdamW", weights, grad_clip=clip), pairs(weights)
    run = optimizer.step if call == "step" else lambda: clip(given)
    run()
    assert clip.skipped_steps == 0  # so that no earlier verdict is left to read
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as trace:
        run()
    names = [event.name for event in trace.events()]
    assert sum("paddle_moe" in name for name in names) == launches
    assert sum("Memcpy" in name and "to" in name for name in names) == 1  # the verdict
    assert sum(name in ("cudaEventSynchronize", "cudaStreamSynchronize") for name in names) == waits

"""Runs work on a second CUDA stream. On the CPU, the work just runs in order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from numpy.typing import NDArray

from paddle_moe._paddle.runtime import HOST
from paddle_moe._paddle.tensors import host_bytes


class SideStream:
    """Wraps a CUDA stream for work that overlaps with what is queued on the current one."""

    def __init__(self, device: int) -> None:
        self._place = None if device == HOST else paddle.CUDAPlace(device)
        self._stream = None if device == HOST else paddle.device.Stream(self._place)

    @contextmanager
    def branching(self) -> Iterator[None]:
        """What is queued inside it runs after all that has been queued before."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(paddle.device.current_stream(self._place))
        with paddle.device.stream_guard(self._stream):
            yield

    def join(self) -> None:
        """The current stream waits for this one. The host does not."""
        if self._stream is not None:
            paddle.device.current_stream(self._place).wait_stream(self._stream)

    def round_trip(self, values: NDArray[Any], work: Any) -> NDArray[Any]:
        """Runs `work(values)` on the device, waiting for nothing on other streams."""
        if self._stream is None:
            return work(paddle.to_tensor(values, place=paddle.CPUPlace())).numpy()
        # Paddle's blocking copies wait for the whole device.
        pinned = paddle.to_tensor(values, place=paddle.CUDAPinnedPlace())
        with paddle.device.stream_guard(self._stream):
            result = work(pinned._copy_to(self._place, False))
            back = result._copy_to(paddle.CUDAPinnedPlace(), False)
        self._stream.synchronize()
        memory: Any = host_bytes(back)
        return memory.view(values.dtype).copy()

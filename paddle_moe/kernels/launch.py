"""Launches Triton's kernels on Paddle's tensors, current device and stream, without PyTorch.

Importing this module does not import Triton. A module that defines kernels does, so its callers
import it inside a function, after `is_available`.
"""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor

from paddle_moe._paddle.operators import is_under_to_static
from paddle_moe._paddle.runtime import HOST, current_device
from paddle_moe._paddle.tensors import device_of, to_numpy

VERSIONS = ((3, 6), (3, 9))  # the oldest and the newest Triton, which CI compiles with
ALIGNMENT = 16  # in bytes, of the start and of each row of a tensor behind a descriptor
_passed: set[tuple[object, ...]] = set()


def is_interpreting() -> bool:
    """Whether Triton's interpreter is on. It must be so before Triton is first imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(device: int) -> str | None:
    """Why no kernel can run on this device, or None if they can."""
    if is_interpreting():
        return _triton_obstacle() if device == HOST else "Triton's interpreter is on"
    return "they need a Hopper GPU" if device == HOST else _gpu_obstacle(device)


@functools.cache
def _gpu_obstacle(device: int) -> str | None:
    major, minor = paddle.device.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"they need a Hopper GPU, and this is sm_{major}{minor}"
    return _triton_obstacle()


@functools.cache
def _triton_obstacle() -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if VERSIONS[0] <= tuple(map(int, triton.__version__.split(".")[:2])) <= VERSIONS[1]:
        return None
    oldest, newest = (f"{major}.{minor}" for major, minor in VERSIONS)
    return f"they need Triton {oldest} to {newest}, and this is {triton.__version__}"


def is_available(tensor: Tensor) -> bool:
    """Whether kernels can take this tensor: a dense one of eager mode, on the current device.

    That device is a Hopper GPU, or the CPU with `TRITON_INTERPRET=1`. The interpreter computes
    bf16 wrongly, so it is given none. Other types, and shapes, are for the caller to check.
    """
    if is_under_to_static() or obstacle(device := current_device()) or tensor.is_dist():
        return False
    return device_of(tensor) == device and (device != HOST or tensor.dtype != paddle.bfloat16)


def processors() -> int:
    """How many multiprocessors the current device has: the grid of a persistent kernel."""
    return _processors(current_device())


@functools.cache
def _processors(device: int) -> int:
    if device == HOST:
        return 2
    return paddle.device.cuda.get_device_properties(device).multi_processor_count


def allocate(shape: list[int], dtype: Any) -> Tensor:
    """A tensor for a kernel to write. Paddle's check for NaN reads it first, so then it is zero."""
    [is_checked] = paddle.get_flags("FLAGS_check_nan_inf").values()
    return (paddle.zeros if is_checked else paddle.empty)(shape, dtype)


class _Pointer:
    """Shows Triton where a tensor starts. Paddle's own types lack the `itemsize` that it reads."""

    def __init__(self, tensor: Tensor) -> None:
        import triton.language as tl

        if not tensor.is_contiguous():
            raise ValueError(f"A kernel got a strided {list(tensor.shape)}. Call contiguous().")
        self.tensor, self.data_ptr = tensor, tensor.data_ptr
        self.dtype = getattr(tl, str(tensor.dtype).rpartition(".")[2])

    def _itself(self, *_: object, **__: object) -> "_Pointer":
        return self

    # The interpreter copies tensors to the host and back by these. Ours are there already.
    untyped_storage = cpu = new_empty = set_ = storage_offset = size = stride = copy_ = _itself


def descriptor(tensor: Tensor, rows: int, columns: int) -> Any:
    """Describes a matrix, or a stack of them, in blocks of `[1, rows, columns]`.

    What lies outside a matrix reads as zero, and is not written.

    Raises:
        ValueError: The tensor is strided, or its start or its rows are not aligned to 16 bytes.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    count, height, width = [1, *tensor.shape][-3:]
    if tensor.data_ptr() % ALIGNMENT or width * tensor.element_size() % ALIGNMENT:
        raise ValueError(
            f"A tensor of the shape {list(tensor.shape)} starts at {tensor.data_ptr():#x}. Its "
            f"start and its rows must be aligned to {ALIGNMENT} bytes."
        )
    shape, strides = [count, height, width], [height * width, width, 1]
    return TensorDescriptor(_Pointer(tensor), shape, strides, [1, rows, columns])


def _current_stream(device: int) -> int:
    return paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream


@functools.cache
def _driver() -> Any:
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

    driver = CudaDriver.__new__(CudaDriver)  # whose __init__ may import PyTorch
    driver.utils, driver.launcher_cls = CudaUtils(), CudaLauncher
    driver.get_device_capability = paddle.device.cuda.get_device_capability
    driver.get_current_device, driver.get_current_stream = current_device, _current_stream
    return driver


def run(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    """Does `kernel[grid](*arguments, **options)` on Paddle's current device and stream.

    `arguments` may hold contiguous Paddle tensors, and descriptors. Triton's driver is ours only
    during the call. Its allocator is never set, so a kernel cannot make descriptors of its own.
    """
    from triton.runtime import driver

    arguments = tuple(_Pointer(each) if isinstance(each, Tensor) else each for each in arguments)
    found = dict(vars(driver))  # `driver.active` would make a driver where there is none yet
    try:
        if not is_interpreting():
            driver.set_active(_driver())
        kernel[grid](*arguments, **options)
    finally:
        vars(driver).update(found)


def _values(result: Tensor | ArrayLike) -> NDArray[np.float64]:
    array = to_numpy(result) if isinstance(result, Tensor) else np.asarray(result)
    if array.dtype == np.uint16:  # bfloat16
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


Pairs = Iterable[tuple[Tensor, Tensor | ArrayLike]]


def agree(pairs: Pairs, tolerance: float) -> bool:
    """Whether each result is within `tolerance` of what is expected, relative to its L2 norm."""
    values = [(_values(found), _values(expected)) for found, expected in pairs]
    return all(
        a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)
        for a, b in values
    )


def check_once(name: str, compute: Callable[[], Pairs], tolerance: float) -> None:
    """Compares kernels with Paddle's operators or NumPy, on their first use on the current device.

    Args:
        name: Says what is compared, such as "the experts in bfloat16". Each name is checked once.
        compute: Runs a small case, and gives pairs of the kernels' result and the expected one.
            It must leave Paddle's random state alone, and not come back here with that name.
        tolerance: See `agree`.

    Raises:
        RuntimeError: They differ. The next use compares again.
    """
    if (key := (name, current_device())) in _passed:
        return
    if not agree(compute(), tolerance):
        raise RuntimeError(
            f"Triton's kernels and their reference disagree on {name}. Run `python -m "
            "paddle_moe`, and report its output. Without Triton, Paddle's operators are used."
        )
    _passed.add(key)

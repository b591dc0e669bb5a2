"""Gradient clipping and the optimizer step: ours, Paddle's, PyTorch's, and their floor.

PyTorch fills all tensors on the device, so only Paddle's own contenders need Paddle's kernels.
"""

import ctypes
import functools
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import paddle
import torch

import paddle_moe as pm
from harness import Call, on_gpu, release_memory, time_alone, time_in_turns
from torch_views import alias, normal, parameter, synchronize
from workloads import Shapes

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}
Pairs = list[tuple[paddle.Tensor, paddle.Tensor]]


@dataclass(frozen=True)
class Setup:
    """The tensors, and the optimizer that steps them. Without one, they are only clipped."""

    shapes: Shapes
    dtype: str
    optimizer: str | None = None
    compact_state: bool = False
    main_grad: bool = False  # gradients are float32 whatever the parameters are
    wrapped: bool = False  # in DistributedOptimizer, which keeps float32 gradients too
    adagc: bool = False
    gradient_scale: float = 1

    @property
    def elements(self) -> int:
        return sum(map(prod, self.shapes))

    @property
    def is_half(self) -> bool:
        return self.dtype != "float32"

    @property
    def traffic(self) -> int:
        """The bytes that the clip, or the clip with an SGD or AdamW step, reads and writes."""
        gradient = 4 if self.main_grad or self.wrapped else WIDTHS[self.dtype]
        if self.optimizer is None:
            return 3 * gradient * self.elements
        master_weight = 4 * self.is_half
        state = master_weight + 8 * (self.optimizer == "AdamW")
        updated = WIDTHS[self.dtype] + (state // 2 if self.compact_state else state)
        return 2 * (gradient + updated) * self.elements

    def max_norms(self) -> Iterator[float]:
        return falling_from(self.elements**0.5 * self.gradient_scale)


def falling_from(norm: float) -> Iterator[float]:
    """Yields ever lower max norms, or clipping in place would have nothing left to scale."""
    return (norm * 0.97**call for call in itertools.count(1))


def pairs_of(setup: Setup) -> Pairs:
    """Returns parameters and their gradients. A clip alone needs no parameters of full size."""
    if setup.optimizer is None:
        # With gradients of their own, they would spread what the clip reads over more of the heap.
        make = paddle.base.framework.EagerParamBase.from_tensor
        pairs = [(make(normal([1], setup.dtype)), normal(s, setup.dtype)) for s in setup.shapes]
    else:
        gradient_dtype = "float32" if setup.main_grad else None
        weights = [parameter(shape, setup.dtype, gradient_dtype) for shape in setup.shapes]
        pairs = [(each, getattr(each, "main_grad", each._grad_ivar())) for each in weights]
    if setup.gradient_scale != 1:
        for _, gradient in pairs:
            alias(gradient).mul_(setup.gradient_scale)
    synchronize()
    return pairs


def clipping(clip: Any, call: Call, max_norms: Iterator[float]) -> Call:
    def run() -> object:
        clip.clip_norm = next(max_norms)
        return call()

    return run


def ours(setup: Setup, attributes: bool = True) -> Call:
    """Calls it as users do, with parameter attributes, groups and a layout, or without them."""
    pairs = pairs_of(setup)
    parameters: Any = [weight for weight, _ in pairs]
    options = {"adaptive": pm.adaptive.AdaGC()} if setup.adagc else {}
    if attributes:
        names = itertools.cycle(["is_expert", "is_expert", "is_distributed", "is_norm", "is_gate"])
        for weight in parameters:
            setattr(weight, next(names), True)
        parameters = pm.split_params_into_different_groups_for_optimizer(parameters)
        options["layout"] = pm.Layout()
    clip = pm.ClipGradByGlobalNorm(1.0, **options)
    if setup.optimizer is None:
        return clipping(clip, lambda: clip(pairs), setup.max_norms())
    state = {"compact_state": True} if setup.compact_state else {}
    optimizer = getattr(pm.optimizer, setup.optimizer)(
        1e-4, parameters=parameters, grad_clip=clip, **state
    )
    if setup.wrapped:
        optimizer = pm.optimizer.DistributedOptimizer(optimizer, pm.Layout())
    return clipping(clip, optimizer.step, setup.max_norms())


def paddles(setup: Setup, kind: type = paddle.nn.ClipGradByGlobalNorm) -> Call:
    pairs, clip = pairs_of(setup), kind(1.0)
    if setup.optimizer is None:
        return clipping(clip, lambda: clip(pairs), setup.max_norms())
    weights = [weight for weight, _ in pairs]
    optimizer = paddle.optimizer.AdamW(parameters=weights, grad_clip=clip, multi_precision=True)
    return clipping(clip, optimizer.step, setup.max_norms())


def paddles_moe_clip(setup: Setup) -> Call:
    from paddle.incubate.distributed.models import moe

    return paddles(setup, moe.ClipGradByGlobalNorm)


def torch_device() -> str:
    return "cuda" if on_gpu() else "cpu"


def pytorch(setup: Setup, make_optimizer: Callable[..., Any] | None = None) -> Call:
    """Uses `clip_grad_norm_(foreach=True)`, and by default the fused AdamW."""
    draw = functools.partial(torch.randn, dtype=getattr(torch, setup.dtype), device=torch_device())
    weights, max_norms = [], setup.max_norms()
    for shape in setup.shapes:
        gradient = draw(shape)
        weights.append(torch.nn.Parameter(draw(shape) if setup.optimizer else gradient))
        weights[-1].grad = gradient
    make_optimizer = make_optimizer or functools.partial(torch.optim.AdamW, fused=True)
    optimizer = make_optimizer(weights) if setup.optimizer else None

    def run() -> None:
        torch.nn.utils.clip_grad_norm_(weights, next(max_norms), foreach=True)
        if optimizer is not None:
            optimizer.step()

    return run


def copy_bandwidth(size: int = 1 << 31) -> float:
    """Returns the bytes a second that a device copy reads and writes together."""
    source = torch.randint(0, 255, (size,), dtype=torch.uint8, device=torch_device())
    target, copies = torch.empty_like(source), 4
    timing = time_alone(lambda: [target.copy_(source) for _ in range(copies)], rounds=7)
    source = target = None
    release_memory()
    return 2 * size * copies / timing.seconds


@functools.cache
def _floor_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-funroll-loops", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_name("floor.cc")
        subprocess.run(["g++", *flags, source, "-o", f"{folder}/floor.so"], check=True)
        return ctypes.CDLL(f"{folder}/floor.so")


def bare_loops(setup: Setup) -> Call:
    """The CPU's floor: the traffic of the clip, or of the clip and AdamW, over flat arrays."""
    width = WIDTHS[setup.dtype]
    widths = [width] + ([4, 4, 4] + [2] * setup.is_half if setup.optimizer else [])
    widths = [2] * 5 if setup.compact_state else widths
    # Paddle's memory, so that pages are of the same size as the other contenders'.
    arrays = [paddle.empty([-(-setup.elements * each // 4)]) for each in widths]
    for each in arrays:
        alias(each).fill_(1)
    library = _floor_library()
    library.set_threads(pm.get_num_threads())

    def call(name: str, used: list[paddle.Tensor], count: int, *streams: int) -> None:
        pointers = [ctypes.c_void_p(array.data_ptr()) for array in used]
        getattr(library, name)(*pointers, ctypes.c_int64(count), *streams)

    def fastest(name: str) -> Call:
        """How many streams draw the most from memory depends on the processor."""
        words = setup.elements * width // 4
        ways = {str(n): functools.partial(call, name, arrays[:1], words, n) for n in (1, 2, 4, 8)}
        timings = time_in_turns(ways, rounds=9 if words > 1 << 20 else 1, warm_up=0)
        return ways[min(timings, key=lambda way: timings[way].seconds)]

    first_pass = fastest("read_all")
    if setup.optimizer:
        name = "step_with_master" if setup.is_half else "step"
        name = "step_with_remainder" if setup.compact_state else name
        second_pass = functools.partial(call, name, arrays, setup.elements)
    else:
        second_pass = fastest("rewrite_all")
    return lambda: (first_pass(), second_pass())

"""What the benchmark times. Each contender owns its data, and is called with the clip's limit."""

import ctypes
import functools
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch
from paddle.incubate.distributed.models import moe

import paddle_moe as pm
from workloads import Shapes

Contender = Callable[[float], object]


@dataclass(frozen=True)
class Case:
    shapes: Shapes
    dtype: str
    with_step: bool
    on_gpu: bool
    threads: int
    is_compact: bool = False
    gradient_scale: float = 1

    @property
    def elements(self) -> int:
        return sum(map(prod, self.shapes))

    @property
    def is_half(self) -> bool:
        return self.dtype != "float32"


@functools.cache
def _noise(dtype: str, scale: float) -> np.ndarray:
    values = np.random.default_rng(0).normal(0, scale, 1 << 20).astype(np.float32)
    if dtype == "bfloat16":  # which Paddle makes of uint16
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def _array(shape: tuple[int, ...], dtype: str, scale: float = 1) -> np.ndarray:
    return np.resize(_noise(dtype, scale)[: prod(shape)], shape)


def paddle_pairs(case: Case) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """Uses none of Paddle's kernels, so that it works on a GPU that Paddle has none for."""
    pairs = []
    for shape in case.shapes:
        gradient = paddle.to_tensor(_array(shape, case.dtype, case.gradient_scale))
        weight = paddle.to_tensor(_array(shape if case.with_step else (1,), case.dtype))
        parameter = paddle.base.framework.EagerParamBase.from_tensor(weight)
        if case.with_step:
            parameter._copy_gradient_from(gradient)
        pairs.append((parameter, None if case.with_step else gradient))
    return pairs


def _with_paddle(case: Case, clip: Any, optimizers: Any, marked: bool = False) -> Contender:
    pairs = paddle_pairs(case)
    parameters: Any = [parameter for parameter, _ in pairs]
    if marked:
        for index, parameter in enumerate(parameters):
            mark = ("is_expert", "is_expert", "is_distributed", "is_norm", "is_gate")[index % 5]
            setattr(parameter, mark, True)
        parameters = pm.split_params_into_different_groups_for_optimizer(parameters)
    if case.with_step:
        options = {"multi_precision": True} | ({"compact_state": True} if case.is_compact else {})
        step = optimizers.AdamW(parameters=parameters, grad_clip=clip, **options).step

    def run(limit: float) -> object:
        clip.clip_norm = limit * case.gradient_scale
        return step() if case.with_step else clip(pairs)

    return run


def ours(case: Case) -> Contender:
    """As users call it: with marks, groups and a layout."""
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout())
    return _with_paddle(case, clip, pm.optimizer, marked=True)


def ours_unmarked(case: Case) -> Contender:
    return _with_paddle(case, pm.ClipGradByGlobalNorm(1.0), pm.optimizer)


def paddle_nn(case: Case) -> Contender | None:
    if case.is_half and not case.on_gpu:
        return None  # Paddle has no such kernels
    return _with_paddle(case, paddle.nn.ClipGradByGlobalNorm(1.0), paddle.optimizer)


def paddle_incubate(case: Case) -> Contender | None:
    if case.with_step or case.is_half:
        return None
    return _with_paddle(case, moe.ClipGradByGlobalNorm(1.0), None)


def pytorch(case: Case, make: Any = None) -> Contender | None:
    if case.is_half and case.with_step and make is None:
        return None  # its AdamW keeps no float32 masters, so it does other work

    def tensor(shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.from_numpy(_array(shape, "float32"))
        return values.to("cuda" if case.on_gpu else "cpu", getattr(torch, case.dtype), copy=True)

    parameters = []
    for shape in case.shapes:
        gradient = tensor(shape)
        parameters.append(torch.nn.Parameter(tensor(shape) if case.with_step else gradient))
        parameters[-1].grad = gradient
    optimizer = make(parameters) if make else torch.optim.AdamW(parameters, fused=True)

    def run(limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True)
        if case.with_step:
            optimizer.step()

    return run


@functools.cache
def _floor_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-funroll-loops", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_name("floor.cc")
        subprocess.run(["g++", *flags, source, "-o", f"{folder}/floor.so"], check=True)
        return ctypes.CDLL(f"{folder}/floor.so")


def floor(case: Case) -> Contender:
    """The same traffic over flat arrays: bare loops on the CPU, device copies on a GPU."""
    width = 2 if case.is_half else 4
    if case.on_gpu:
        step_bytes = 20 if case.is_compact else 30 if case.is_half else 32
        traffic = case.elements * (step_bytes if case.with_step else 3 * width)
        copies = -(-traffic // (1 << 32))
        source = torch.zeros(traffic // copies // 2, dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)
        return lambda limit: [target.copy_(source) for _ in range(copies)]

    widths = [width] + ([4, 4, 4] + [2] * case.is_half if case.with_step else [])
    widths = [2] * 5 if case.is_compact else widths
    # Paddle's memory, so that pages are of the same size as the other contenders'.
    arrays = [paddle.ones([case.elements * each // 4]) for each in widths]
    library = _floor_library()
    library.set_threads(case.threads)

    def call(name: str, used: list[paddle.Tensor], count: int, *streams: int) -> None:
        pointers = [ctypes.c_void_p(array.data_ptr()) for array in used]
        getattr(library, name)(*pointers, ctypes.c_int64(count), *streams)

    def fastest(name: str) -> Callable[[], None]:
        """How many streams draw the most from memory depends on the processor."""
        words = case.elements * width // 4
        ways = [functools.partial(call, name, arrays[:1], words, n) for n in (1, 2, 4, 8)]
        rounds = [[timeit.timeit(way, number=1) for way in ways] for _ in range(9)]
        return ways[np.argmin(np.median(rounds, axis=0))]

    first_pass = fastest("read_all")
    if case.with_step:
        name = "step_with_master" if case.is_half else "step"
        name = "step_with_remainder" if case.is_compact else name
        second_pass = functools.partial(call, name, arrays, case.elements)
    else:
        second_pass = fastest("rewrite_all")

    def run(limit: float) -> None:
        first_pass()
        second_pass()

    return run


CONTENDERS: dict[str, Callable[[Case], Contender | None]] = {
    "ours": ours,
    "unmarked": ours_unmarked,
    "floor": floor,
    "paddle": paddle_nn,
    "paddle-moe-clip": paddle_incubate,
    "pytorch": pytorch,
}

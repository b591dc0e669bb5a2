"""What every benchmark measures and reports with: options, a timer, memory probes and a table.

Contenders take turns, so that a busy machine slows them alike. A time is the median over the
rounds, and a ratio is the median of each round's ratio. On several ranks, every rank must take
each measurement, and the result is the worst rank's.

PyTorch is imported only for its profiler, so a benchmark without a PyTorch peer does not need it.
"""

import argparse
import ctypes
import gc
import re
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_moe as pm

Call = Callable[[], object]
Result = TypeVar("Result")


class Parser(argparse.ArgumentParser):
    """Adds the options that benchmarks share, and applies the device and the number of threads.

    Args:
        rounds: The default of `--rounds`. None leaves it to the benchmark, and 0 omits the option.
        threads: The default of `--threads`. None leaves each library at its own default.
        cpu_only: Whether the benchmark runs on the CPU whatever devices there are.
    """

    def __init__(
        self,
        description: str | None,
        rounds: int | None = 0,
        threads: int | None = None,
        cpu_only: bool = False,
    ) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=layout)
        if cpu_only:
            self.set_defaults(device="cpu")
        else:
            self.add_argument("--device", choices=["cpu", "gpu"], default=paddle.get_device()[:3])
        self.add_argument("--threads", type=positive_int, default=threads, help="on the CPU")
        if rounds != 0:
            self.add_argument("--rounds", type=positive_int, default=rounds)

    def start(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        options = self.parse_args(arguments)
        if options.device == "gpu" and not paddle.is_compiled_with_cuda():
            self.error("--device gpu needs paddlepaddle-gpu, and this Paddle is a CPU build")
        paddle.set_device(options.device)
        if options.threads:
            pm.set_num_threads(options.threads)
            if not on_gpu():  # where Paddle's math library is in use
                paddle.base.core.set_num_threads(options.threads)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(options.threads)
        return options


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def on_gpu() -> bool:
    return paddle.get_device().startswith("gpu")


def _on_ranks() -> bool:
    return dist.get_world_size() > 1 and dist.is_initialized()


def worst_rank(values: Any) -> Any:
    """Returns the maximum over the ranks of a number, or of each element of a sequence."""
    if not _on_ranks():
        return values
    maxima = paddle.to_tensor(np.ravel(values).astype(np.float64))
    dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima.numpy().reshape(np.shape(values)).tolist()


# Time


class Lap(NamedTuple):
    """Seconds from an idle device until it is idle again, and until the call returned."""

    seconds: float
    host_seconds: float


@dataclass(frozen=True)
class Timing:
    """One contender's seconds in each round."""

    rounds: Sequence[float]
    host_rounds: Sequence[float] = ()

    @classmethod
    def of(cls, laps: Sequence[Lap]) -> "Timing":
        return cls(*zip(*laps, strict=True))

    @property
    def seconds(self) -> float:
        return median(self.rounds)

    @property
    def host_seconds(self) -> float:
        return median(self.host_rounds)

    def speed_over(self, other: "Timing") -> float:
        return median(theirs / own for own, theirs in zip(self.rounds, other.rounds, strict=True))

    def beside(self, ours: "Timing", as_share: bool = False) -> str:
        """Formats this time, with our speed over this contender's in brackets."""
        ratio = ours.speed_over(self)
        return f"{self} ({ratio:.0%})" if as_share else f"{self} ({ratio:.2f}x)"

    def __str__(self) -> str:
        return milliseconds(self.seconds)


def idle_clock() -> float:
    """Returns the time once the device has finished its work, on every framework's streams."""
    if on_gpu():
        paddle.device.cuda.synchronize()
    return time.perf_counter()


def time_call(call: Call) -> Lap:
    if _on_ranks():
        dist.barrier()
    start = idle_clock()
    result = call()
    returned, idle = time.perf_counter(), idle_clock()
    del result  # only now, since freeing it is no part of the call
    return Lap(*worst_rank([idle - start, returned - start]))


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps whoever happens to trigger a garbage collection from paying for everyone's objects."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def take_turns(
    measurements: Mapping[str, Callable[[], Result]], rounds: int, warm_up: int = 2
) -> dict[str, list[Result]]:
    """Takes each measurement once a round, and returns the results after the warm-up rounds."""
    results: dict[str, list[Result]] = {name: [] for name in measurements}
    with frozen_heap():
        for _ in range(warm_up + rounds):
            for name, measure in measurements.items():
                if len(measurements) > 1 and not on_gpu():
                    time.sleep(0.02)  # for the last contender's threads to stop spinning
                results[name].append(measure())
    return {name: each[warm_up:] for name, each in results.items()}


@dataclass(frozen=True)
class Prepared:
    """A contender with untimed work before each call. `prepare` does it and returns the call."""

    prepare: Callable[[], Call]


Contender = Call | Prepared


def time_turn(contender: Contender) -> Lap:
    return time_call(contender.prepare() if isinstance(contender, Prepared) else contender)


def time_in_turns(
    contenders: Mapping[str, Contender], rounds: int, warm_up: int = 2
) -> dict[str, Timing]:
    turns = {name: partial(time_turn, each) for name, each in contenders.items()}
    return {name: Timing.of(laps) for name, laps in take_turns(turns, rounds, warm_up).items()}


def time_alone(call: Call, rounds: int, warm_up: int = 2) -> Timing:
    return time_in_turns({"alone": call}, rounds, warm_up)["alone"]


def kernel_seconds(call: Call) -> Counter[str]:
    """Returns the time of each GPU kernel in one call, by PyTorch's profiler. The CPU has none."""
    import torch

    seconds = Counter[str]()
    if on_gpu():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            time_call(call)
        for event in trace.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                seconds[kernel_label(event.name)] += event.device_time / 1e6
    return seconds


def kernel_label(signature: str) -> str:
    """Shortens a kernel's signature. Muon's three passes are one template, so they keep a tag."""
    if ours := re.search(r"paddle_moe::.*?cuda::(?:\(anonymous namespace\)::)?(\w+)", signature):
        rule = re.search("Momentum|Normalise|Move", signature)
        return f"{ours[1]}<{rule[0]}>" if rule else ours[1]
    if re.search("gemm|nvjet|cutlass", signature):
        return "matmul"
    name = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split("[<(]", name)[0].rpartition("::")[2].strip()


# Memory


class Peak(NamedTuple):
    """A call's result and time, and its peak of resident host memory in bytes."""

    result: Any
    seconds: float
    over_start: float
    temporary: float  # over what is resident at the start or at the end, whichever is more


def release_memory() -> None:
    """Hands back what the allocators keep of freed objects."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if on_gpu():
        paddle.device.cuda.empty_cache()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _process_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def bytes_in_use() -> int:
    """Returns this rank's resident memory, or on a GPU what Paddle has allocated there."""
    release_memory()
    return paddle.device.cuda.memory_allocated() if on_gpu() else _process_bytes("VmRSS")


def peak_memory(call: Call, warm_up: bool = False) -> Peak:
    if warm_up:
        call()
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, results = _process_bytes("VmRSS"), []
    seconds = time_call(lambda: results.append(call())).seconds
    release_memory()
    peak, end = _process_bytes("VmHWM"), _process_bytes("VmRSS")
    return Peak(results[0], seconds, *worst_rank([peak - start, peak - max(start, end)]))


def peak_python_bytes(call: Call) -> int:
    """Counts Python's own allocations, for peaks so small that they fit in pages it already has."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Reports


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class Table:
    """Prints a Markdown table on rank 0, each row as soon as it is known. None prints as a dash."""

    def __init__(self, *titles: object) -> None:
        say("")
        self.row(*titles)
        say("|---" * len(titles) + "|")

    def row(self, *cells: object) -> None:
        say(f"| {' | '.join('-' if each is None else str(each) for each in cells)} |")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f} MB"

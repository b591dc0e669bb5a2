"""Times our kernels through the calls that users make, beside PyTorch, Paddle and the floor.

On the CPU, the default is gradient clipping alone and with an AdamW step, and the floor is a bare
loop with the same memory traffic. On a GPU, the default is every kernel, and the floor is a call's
bytes at the bandwidth of a device copy. Each row then also has the host's part of the call, and the
time of each kernel. `--small` runs the GPU's cases on tiny tensors, on either device.
"""

import argparse
import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import paddle
import torch

import contenders
import harness
import paddle_moe as pm
from contenders import WIDTHS, Setup
from harness import Call, Table, Timing, milliseconds, on_gpu
from paddle_moe.optimizer.muon.rule import COEFFICIENTS
from torch_views import alias, normal, parameter, synchronize
from workloads import MATRICES, WORKLOADS, Shapes, shrunk

# transformers takes any module of this name for Hugging Face's `kernels`, and fails on no version.
__version__ = "0"

PADDLES = ["paddle", "paddle-moe-clip"]
SKIPPABLE = ["no-attributes", "floor", *PADDLES, "pytorch"]
STEP_VARIANTS = {
    "": {},
    "compact state": {"compact_state": True},
    "main_grad": {"main_grad": True},
    "compact state, main_grad": {"compact_state": True, "main_grad": True},
    "SGD": {"optimizer": "SGD"},
    "AdaGC": {"adagc": True},
    "DistributedOptimizer": {"wrapped": True},
}
# The source's dtype, the target's, the factor, and whether the source is added.
COPIES = {
    "bfloat16 added into float32": ("bfloat16", "float32", 1, True),
    "bfloat16 added into bfloat16": ("bfloat16", "bfloat16", 0.5, True),
    "float32 to bfloat16": ("float32", "bfloat16", 1, False),
    "zeros to float32": (None, "float32", 1, False),
}
SINGLE_TENSORS = {"268 M": [(65536, 4096)], "4 M": [(1024, 4096)], "1.5 M": [(768, 2048)]}


class Case(NamedTuple):
    call: str
    workload: str
    dtype: str
    variant: str = ""
    with_paddle: bool = True  # False where its tensors would not fit in 80 GB beside the others'


GPU_CASES = [
    *(Case("clip", "gpt2-xl", dtype) for dtype in WIDTHS),
    *(Case("clip", "moe-fine", dtype) for dtype in ("float32", "bfloat16")),
    *(Case("clip", name, "bfloat16") for name in ("moe-ep8", "gpt2", "unaligned")),
    Case("clip", "tiny", "float32"),
    *(Case("clip", "gpt2-xl", dtype, "exact and ZClip") for dtype in ("float32", "bfloat16")),
    Case("clip", "tiny", "float32", "exact and ZClip"),
    *(
        Case("step", name, dtype, variant, with_paddle=name != "gpt2-xl")
        for name in ("gpt2-xl", "moe-fine", "tiny")
        for dtype, variant in [("float32", ""), ("bfloat16", ""), ("bfloat16", "compact state")]
    ),
    Case("step", "stacked", "float16"),
    Case("step", "stacked", "float32", "SGD"),
    *(
        Case("step", "stacked", "bfloat16", variant)
        for variant in ("main_grad", "compact state, main_grad", "AdaGC", "DistributedOptimizer")
    ),
    *(Case("step", "unaligned", "bfloat16", variant) for variant in ("", "DistributedOptimizer")),
    *(Case("norm", "gpt2-xl", dtype) for dtype in ("float32", "bfloat16")),
    Case("norm", "tiny", "float32"),
    *(Case("norm", "268 M", d, v) for d in WIDTHS for v in ("exact", "exact, 6 decades")),
    *(Case("copy", "268 M", target, variant) for variant, (_, target, *_) in COPIES.items()),
    *(Case("copy", name, "float32", "bfloat16 added into float32") for name in ("4 M", "1.5 M")),
    *(Case("fingerprint", "268 M", dtype) for dtype in ("float32", "bfloat16")),
    *(Case("muon", name, "bfloat16") for name in ("experts", "gpt2-xl", "dense-8b", "moe-fine")),
    Case("muon", "untuned", "bfloat16"),
]


@dataclass
class Entrants:
    """The contenders of a case, each of which is made only if it is not skipped."""

    makers: dict[str, Callable[[], Call]]
    traffic: int | None = None  # bytes, if memory bounds the call


def clip_or_step(case: Case, shapes: Shapes) -> Entrants:
    setup = Setup(shapes, case.dtype, "AdamW" if case.call == "step" else None)
    if case.variant == "exact and ZClip":
        return clip_options(setup)
    setup = replace(setup, **STEP_VARIANTS[case.variant])
    makers = {"ours": contenders.ours}
    if case.workload == "tiny" and case.dtype == "float32":
        makers["no-attributes"] = partial(contenders.ours, attributes=False)
    if not on_gpu() and case.variant in ("", "compact state"):
        makers["floor"] = contenders.bare_loops
    # Paddle has no bf16 or fp16 kernels for these on the CPU.
    if case.with_paddle and not case.variant and (on_gpu() or not setup.is_half):
        makers["paddle"] = contenders.paddles
        if case.call == "clip" and not setup.is_half:
            makers["paddle-moe-clip"] = contenders.paddles_moe_clip
    # PyTorch's AdamW keeps no master weights, so in bf16 only compact state has as little traffic.
    is_same_work = not case.variant and (case.call == "clip" or not setup.is_half)
    if is_same_work or case.variant == "compact state":
        makers["pytorch"] = contenders.pytorch
    return Entrants({name: partial(make, setup) for name, make in makers.items()}, setup.traffic)


def clip_options(setup: Setup) -> Entrants:
    pairs, max_norms = contenders.pairs_of(setup), setup.max_norms()

    def clipping(**options: object) -> Call:
        clip = pm.ClipGradByGlobalNorm(1.0, **options)
        return contenders.clipping(clip, lambda: clip(pairs), max_norms)

    makers = {"ours": clipping, "ours, exact": partial(clipping, exact=True)}
    makers["ours, ZClip"] = partial(clipping, adaptive=pm.adaptive.ZClip())
    return Entrants(makers, setup.traffic)


def norm(case: Case, shapes: Shapes) -> Entrants:
    tensors = [normal(shape, case.dtype) for shape in shapes]
    if "decades" in case.variant:  # rows of very different sizes, as an embedding's gradient has
        for each in map(alias, tensors):
            each.mul_(10 ** (-6 * torch.rand(len(each), 1, device=each.device)))
    call = partial(pm.ops.squared_l2_norm, tensors, exact="exact" in case.variant)
    return Entrants({"ours": lambda: call}, sum(map(prod, shapes)) * WIDTHS[case.dtype])


def copy(case: Case, shapes: Shapes) -> Entrants:
    source_dtype, target_dtype, factor, adds = COPIES[case.variant]
    source = normal(shapes[0], source_dtype) if source_dtype else None
    call = partial(pm.ops.copy_scale_add, source, normal(shapes[0], target_dtype), factor, adds)
    width = WIDTHS.get(source_dtype, 0) + WIDTHS[target_dtype] * (1 + adds)
    return Entrants({"ours": lambda: call}, prod(shapes[0]) * width)


def fingerprint(case: Case, shapes: Shapes) -> Entrants:
    tensor = normal(shapes[0], case.dtype)
    traffic = prod(shapes[0]) * WIDTHS[case.dtype]
    return Entrants({"ours": lambda: lambda: int(pm.ops.Fingerprint(tensor))}, traffic)


def muon(case: Case, shapes: Shapes) -> Entrants:
    """PyTorch's Muon keeps no master weights, so its parameters are float32."""
    setup = Setup(shapes, case.dtype, "Muon")
    makers = {"ours": partial(contenders.ours, setup, attributes=False)}
    if case.workload != "moe-fine":  # which takes it 1.5 s a step on an H100
        in_float32 = replace(setup, dtype="float32")
        makers["pytorch"] = partial(contenders.pytorch, in_float32, torch.optim.Muon)
    return Entrants(makers)


CALLS = {
    "clip": clip_or_step,
    "step": clip_or_step,
    "norm": norm,
    "copy": copy,
    "fingerprint": fingerprint,
    "muon": muon,
}


def norm_error(shapes: Shapes, dtype: str) -> float:
    tensors = [normal(shape, dtype) for shape in shapes]
    expected = sum(alias(each).double().square().sum() for each in tensors).item()
    synchronize()
    return abs((pm.ops.squared_l2_norm(tensors).item() / expected) ** 0.5 - 1)


def muon_error(shape: tuple[int, ...], dtype: str) -> float:
    """Returns the distance of one update from the textbook's in float64, over its length."""
    weight = parameter(shape, dtype)
    alias(weight).zero_()
    x = alias(weight._grad_ivar()).double()
    x = x / x.norm()
    synchronize()
    pm.optimizer.Muon(1.0, [weight]).step()
    synchronize()
    for a, b, c in COEFFICIENTS["quintic"]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    expected = -0.2 * max(shape) ** 0.5 * x
    return ((alias(weight).double() - expected).norm() / expected.norm()).item()


def report_errors(cases: list[Case], small: bool) -> None:
    """Shows that what was timed is right."""
    table = Table("result", "workload", "dtype", "relative error against float64")
    for case in cases:
        if case.call == "clip" and not case.variant:
            error = norm_error(shapes_of(case, small), case.dtype)
            table.row("gradient norm", case.workload, case.dtype, f"{error:.1e}")
            harness.release_memory()
    if any(case.call == "muon" for case in cases):
        # The float32 one is square, since another shape would need Paddle's kernels.
        shapes, dtypes = [(768, 2048), (1024, 520), (512, 512)], ["bfloat16", "bfloat16", "float32"]
        for shape, dtype in zip(shrunk(shapes) if small else shapes, dtypes, strict=True):
            error = muon_error(shape, dtype)
            table.row("Muon's update", f"{shape[0]} x {shape[1]}", dtype, f"{error:.1e}")


def shapes_of(case: Case, small: bool) -> Shapes:
    shapes = (MATRICES if case.call == "muon" else WORKLOADS | SINGLE_TENSORS)[case.workload]
    return shrunk(shapes) if small else shapes


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    """Clips and steps are every workload in every dtype, unless the GPU's own list applies."""
    is_gpu_list = (on_gpu() or options.small) and not options.workloads
    calls = options.calls or (list(CALLS) if is_gpu_list else ["clip", "step"])
    workloads, cases = options.workloads or ["gpt2", "moe-fine", "tiny"], []
    for call in calls:
        if is_gpu_list or call not in ("clip", "step"):
            cases += [c for c in GPU_CASES if c.call == call and c.dtype in options.dtypes]
        else:
            for workload, dtype in itertools.product(workloads, options.dtypes):
                if workload != "tiny" or dtype == options.dtypes[0]:
                    cases.append(Case(call, workload, dtype))
    return cases


def device_cells(timing: Timing, kernels: Counter[str], floor: float | None) -> list[str | None]:
    """Formats the host's part, the kernels' sum, their share of the floor, and the main kernels."""
    if not (total := sum(kernels.values())):
        return [None] * 4
    main = [f"{name} {s * 1e3:.3f}" for name, s in kernels.most_common(7) if s > 0.015 * total]
    share = f"{floor / total:.0%}" if floor else None
    return [milliseconds(timing.host_seconds), milliseconds(total), share, ", ".join(main)]


def measure(
    case: Case, options: argparse.Namespace, bandwidth: float, table: Table
) -> dict[str, Timing]:
    entered = CALLS[case.call](case, shapes_of(case, options.small))
    calls = {name: make() for name, make in entered.makers.items() if name not in options.skip}
    rounds = options.rounds or (3 if case.call == "muon" else 7 if on_gpu() else 15)
    timings, floor = harness.time_in_turns(calls, rounds), None
    if entered.traffic and "floor" not in [*timings, *options.skip]:
        floor = entered.traffic / bandwidth
        timings["floor"] = Timing([floor] * rounds)
    for name, timing in timings.items():
        ratio = timings["ours"].speed_over(timing)
        speed = None if name == "ours" else f"{ratio:.0%}" if name == "floor" else f"{ratio:.2f}x"
        kernels = harness.kernel_seconds(calls[name]) if name in calls else Counter[str]()
        label = f"{case.call}, {case.variant}" if case.variant else case.call
        on_device = device_cells(timing, kernels, floor) if on_gpu() else []
        table.row(label, case.workload, case.dtype, name, timing, speed, *on_device)
    return timings


def contender_named(name: str) -> str:
    return "no-attributes" if name == "unmarked" else name  # which older commands have


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = harness.Parser(__doc__, rounds=None, threads=2)
    parser.add_argument("--calls", nargs="+", choices=list(CALLS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="to clip and step")
    parser.add_argument("--dtypes", nargs="+", choices=list(WIDTHS), default=list(WIDTHS))
    parser.add_argument("--skip", nargs="+", type=contender_named, choices=SKIPPABLE, default=[])
    parser.add_argument(
        "--without-paddle-kernels",
        action="store_true",
        help="skip the contenders that need them, for a GPU that Paddle has no kernels for",
    )
    parser.add_argument("--small", action="store_true", help="use a few tiny tensors")
    parser.add_argument("--chart", type=Path, help="draw the float32 rows into this PNG file")
    options = parser.start(arguments)
    options.skip = [*options.skip, *PADDLES * options.without_paddle_kernels]
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    cases = chosen_cases(options)
    bandwidth = contenders.copy_bandwidth(1 << (20 if options.small else 31 if on_gpu() else 28))
    cpu = f"CPU, {pm.ops.get_vector_path()}, {options.threads} threads"
    print(f"Paddle {paddle.__version__}, PyTorch {torch.__version__}, ", end="")
    print(f"{torch.cuda.get_device_name() if on_gpu() else cpu}.")
    print(f"A copy reads and writes {bandwidth / 1e9:,.0f} GB/s.")
    on_device = ["host", "kernels", "kernels, of the floor", "each kernel, ms"] * on_gpu()
    titles = ["call", "workload", "dtype", "contender", "time", "our speed over theirs"]
    table, results = Table(*titles, *on_device), {}
    for case in cases:
        try:
            results[case] = measure(case, options, bandwidth, table)
        except Exception:  # such as a case that is too large for this GPU: the others still count
            traceback.print_exc()
        harness.release_memory()
    report_errors(list(results), options.small)
    drawn = [case for case in results if case.dtype == "float32" and not case.variant]
    if options.chart and drawn:
        from speed_charts import draw_times  # only now, so that a GPU host needs no matplotlib

        draw_times({f"{c.call}, {c.workload}": results[c] for c in drawn}, options.chart)
    if failed := [" ".join(case[:4]).strip() for case in cases if case not in results]:
        sys.exit(f"These cases failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()

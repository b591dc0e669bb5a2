"""Times the clip, and the clip with an AdamW step, beside Paddle, PyTorch and the floor.

Contenders take turns in one process. A figure is the median over the rounds, and a ratio is the
median of each round's ratio.
"""

import argparse
import gc
import itertools
import time
from pathlib import Path
from statistics import median

import paddle
import torch
from matplotlib.figure import Figure

import paddle_moe as pm
from contenders import CONTENDERS, Case, Contender
from workloads import WORKLOADS

Times = dict[str, list[float]]


def race(case: Case, names: list[str], rounds: int) -> Times:
    """Seconds for each contender and round."""
    made = {name: CONTENDERS[name](case) for name in names}
    contenders = {name: run for name, run in made.items() if run is not None}
    # Lower each round, or a clip that works in place would have nothing left to do.
    limits = [case.elements**0.5 * 0.95 ** (number + 1) for number in range(rounds + 2)]
    return take_turns(contenders, limits, case.on_gpu)


def take_turns(contenders: dict[str, Contender], limits: list[float], on_gpu: bool) -> Times:
    """A round for each limit, of which two warm up."""
    times: Times = {name: [] for name in contenders}
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    gc.collect()
    gc.freeze()  # or whoever happens to trigger a collection pays for everyone's objects
    for number, limit in enumerate(limits, -2):
        for name, run in contenders.items():
            time.sleep(0.02)  # for the last contender's threads to stop spinning
            wait()
            start = time.perf_counter()
            run(limit)
            wait()
            if number >= 0:
                times[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return times


def speedup(times: Times, over: str) -> float:
    return median(theirs / ours for theirs, ours in zip(times[over], times["ours"], strict=True))


def cell(times: Times, name: str) -> str:
    if name not in times:
        return "-"
    milliseconds = f"{median(times[name]) * 1e3:.4g} ms"
    if name == "ours":
        return milliseconds
    ratio = speedup(times, name)
    return f"{milliseconds} ({ratio:.0%})" if name == "floor" else f"{milliseconds} ({ratio:.2f}x)"


def draw(results: dict[str, Times], path: Path) -> None:
    figure = Figure(figsize=(2 * len(results), 2.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, times) in zip(panels, results.items(), strict=True):
        names = [name for name in ("floor", "ours", "pytorch", "paddle") if name in times]
        colors = ["C0" if name == "ours" else "silver" for name in names]
        bars = axes.bar(names, [median(times[name]) * 1e3 for name in names], color=colors)
        axes.bar_label(bars, fmt="%.0f", fontsize="small")
        axes.set(title=title, yticks=[], ymargin=0.12)
        axes.tick_params(labelsize=8)
    panels[0].set_ylabel("milliseconds")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default=paddle.get_device()[:3])
    parser.add_argument("--calls", nargs="+", choices=["clip", "step"], default=["clip", "step"])
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS))
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--skip", nargs="+", choices=list(CONTENDERS)[1:], default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, help="draw the float32 rows into this PNG file")
    options = parser.parse_args()

    on_gpu = options.device == "gpu"
    paddle.set_device(options.device)
    for library in (pm, torch, paddle.base.core):
        library.set_num_threads(options.threads)
    large = ["gpt2-xl", "moe-ep8"] if on_gpu else ["gpt2"]
    workloads = options.workloads or [*large, "moe-fine", "tiny"]
    names = [name for name in CONTENDERS if name not in options.skip]
    print(f"Paddle {paddle.__version__}, PyTorch {torch.__version__}, {options.device}, ", end="")
    print(f"{pm.ops.get_vector_path()}, {options.threads} threads.")
    print("In brackets: our speed over theirs.")
    print(f"\n| call | workload | dtype | {' | '.join(names)} |\n{'|---' * (len(names) + 3)}|")
    drawn = {}
    for call, workload, dtype in itertools.product(options.calls, workloads, options.dtypes):
        too_large = (call, workload) == ("step", "moe-ep8") and not options.workloads
        if too_large or (workload == "tiny" and dtype != options.dtypes[0]):
            continue
        case = Case(WORKLOADS[workload], dtype, call == "step", on_gpu, options.threads)
        entrants = [name for name in names if name != "unmarked" or workload == "tiny"]
        times = race(case, entrants, options.rounds)
        cells = [call, workload, dtype, *(cell(times, name) for name in names)]
        print(f"| {' | '.join(cells)} |", flush=True)
        if dtype == "float32":
            drawn[f"{call}, {workload}"] = times
    if options.chart and drawn:
        draw(drawn, options.chart)


if __name__ == "__main__":
    main()

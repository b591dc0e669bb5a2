"""Draws docs/layouts.png and docs/muon-layouts.png: tools/launch.py 4 benchmarks/layouts.py

It trains the example on each layout: with AdamW, where it asks Paddle's MoE clip about the same
gradients, and with Muon.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import paddle
from matplotlib.figure import Figure
from paddle.incubate.distributed.models import moe

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
import train  # noqa: E402
from experiment import Experiment  # noqa: E402

LAYOUTS = {
    "dp 4": "",
    "ep 4": "--ep 4",
    "tp 2, ep 2": "--tp 2 --ep 2",
    "tp 4": "--tp 4",
    "tp 2, ep 4, whole experts": "--tp 2 --ep 4 --expert-tp 1",
}


MUON_LAYOUTS = {
    "dp 4": "",
    "ZeRO 4": "--sharding 4",
    "tp 4": "--tp 4",
    "tp 2, ep 2, ZeRO 2": "--tp 2 --ep 2 --sharding 2",
    "pp 2, ep 2, ZeRO 2": "--pp 2 --ep 2 --sharding 2",
}


def paddles_norm(job: Experiment) -> float:
    """It does not tell its norm, but a limit far below it shows in the factor."""
    limit = 1e-6
    clip = moe.ClipGradByGlobalNorm(limit, lambda p: hasattr(p, "is_expert"), job.layout.ep_group)
    pairs = [(parameter, parameter.grad) for parameter in job.model.parameters()]
    return limit * (paddle.linalg.norm(pairs[0][1]) / paddle.linalg.norm(clip(pairs)[0][1])).item()


def norms(last: int) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    ours, theirs = figure.subplots(1, 2, sharey=True)
    for index, (name, flags) in enumerate(LAYOUTS.items()):
        job = Experiment(train.parse(f"--steps {last} {flags}".split()))
        rows = [(record["step"], record["norm"], paddles_norm(job)) for record in job.run()]
        steps, *found = zip(*rows, strict=True)
        for axes, values in zip((ours, theirs), found, strict=True):
            axes.plot(
                steps, values, marker="osD^v"[index], markevery=(index, 5), label=name, linewidth=1
            )
    ours.set(title="paddle_moe", xlabel="step", ylabel="gradient norm", ylim=(0, None))
    theirs.set(title="Paddle's MoE clip on rank 0, same gradients", xlabel="step")
    ours.legend(fontsize="small")
    return figure


def muon(last: int) -> Figure:
    figure, curves = Figure(figsize=(6, 3.4), layout="constrained"), []
    axes = figure.subplots()
    for index, (name, flags) in enumerate(MUON_LAYOUTS.items()):
        job = Experiment(train.parse(f"--steps {last} --optimizer muon {flags}".split()))
        curves.append([record["loss"] for record in job.run()])
        style = {"marker": "osD^v"[index], "markevery": (index, 5), "linewidth": 1}
        axes.plot(range(1, last + 1), curves[-1], label=name, **style)
    gap = np.ptp(curves, axis=0).max()
    axes.set(title=f"Muon: at most {gap:.0e} apart", xlabel="step", ylabel="loss")
    axes.legend(fontsize="small")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--folder", type=Path, default=ROOT / "docs")
    options = parser.parse_args(arguments)
    for name, draw in (("layouts", norms), ("muon-layouts", muon)):
        figure = draw(options.steps)
        if paddle.distributed.get_rank() == 0:
            figure.savefig(options.folder / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()

"""Draws docs/layouts.png: tools/launch.py 4 tools/plot_layouts.py

Trains the example on each layout, and asks Paddle's MoE clip about the same gradients.
"""

import sys
from pathlib import Path

import paddle
from matplotlib.figure import Figure
from paddle.incubate.distributed.models import moe

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
import train  # noqa: E402

LAYOUTS = {
    "dp 4": "",
    "ep 4": "--ep 4",
    "tp 2, ep 2": "--tp 2 --ep 2",
    "tp 4": "--tp 4",
    "tp 2, ep 4, whole experts": "--tp 2 --ep 4 --expert-tp 1",
}


def paddles_norm(job: train.Trainer) -> float:
    """It does not tell its norm, but a limit far below it shows in the factor."""
    limit = 1e-6
    clip = moe.ClipGradByGlobalNorm(limit, lambda p: hasattr(p, "is_expert"), job.layout.ep_group)
    pairs = [(parameter, parameter.grad) for parameter in job.model.parameters()]
    return limit * (paddle.linalg.norm(pairs[0][1]) / paddle.linalg.norm(clip(pairs)[0][1])).item()


def main() -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    ours, theirs = figure.subplots(1, 2, sharey=True)
    for index, (name, flags) in enumerate(LAYOUTS.items()):
        job = train.Trainer(train.parse(f"--steps 30 {flags}".split()))
        rows = [(record["step"], record["norm"], paddles_norm(job)) for record in job.run()]
        steps, *norms = zip(*rows, strict=True)
        for axes, values in zip((ours, theirs), norms, strict=True):
            axes.plot(
                steps, values, marker="osD^v"[index], markevery=(index, 5), label=name, linewidth=1
            )
    ours.set(title="paddle_moe", xlabel="step", ylabel="gradient norm", ylim=(0, None))
    theirs.set(title="Paddle's MoE clip on rank 0, same gradients", xlabel="step")
    ours.legend(fontsize="small")
    if paddle.distributed.get_rank() == 0:
        figure.savefig(ROOT / "docs/layouts.png", dpi=100)


if __name__ == "__main__":
    main()

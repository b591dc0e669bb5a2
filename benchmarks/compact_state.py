"""Times compact state beside full state, its floor, PyTorch's fused AdamW and torchao's 8-bit one.

It also measures how far each ends from float64, and times gradients with subnormal squares.
"""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
import torch

import contenders
import harness
import paddle_moe as pm
from contenders import Setup
from harness import Table
from workloads import WORKLOADS, Shapes, shrunk


def torchaos_adamw(*arguments: Any, **options: Any) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(*arguments, **options)


PEERS = {"pytorch": partial(torch.optim.AdamW, fused=True), "torchao": torchaos_adamw}
RATE, SIZE = 1e-5, 4096


def errors(steps: int, peers: list[str]) -> dict[str, float]:
    """How far the weights end from float64's, over how far those went. Gradients fall tenfold."""
    random = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(SIZE, generator=random)).bfloat16()
    as_paddle = lambda each: paddle.to_tensor(each.view(torch.int16).numpy().view(np.uint16))  # noqa: E731
    theirs = {name: torch.nn.Parameter(start.clone()) for name in peers}
    theirs["float64"] = torch.nn.Parameter(start.double())
    ours = {
        name: paddle.base.framework.EagerParamBase.from_tensor(as_paddle(start))
        for name in ("compact", "full")
    }
    optimizers: list[Any] = [
        PEERS.get(name, torch.optim.AdamW)([each], lr=RATE, weight_decay=0)
        for name, each in theirs.items()
    ]
    for name, each in ours.items():
        each.stop_gradient = False
        options = {"weight_decay": 0.0, "compact_state": name == "compact"}
        optimizers.append(pm.optimizer.AdamW(RATE, parameters=[each], **options))
    for step in range(steps):
        gradient = (0.5 + torch.randn(SIZE, generator=random)) * (0.1 if step > steps / 4 else 1)
        for each in theirs.values():
            each.grad = gradient.bfloat16().to(each.dtype)
        for each in ours.values():
            each.main_grad = as_paddle(gradient.bfloat16())
        for optimizer in optimizers:
            optimizer.step()
    ends = {name: each.detach().double().numpy() for name, each in theirs.items()}
    ends |= {name: each.astype("float32").numpy() for name, each in ours.items()}
    distance = np.linalg.norm((exact := ends.pop("float64")) - start.double().numpy())
    return {name: float(np.linalg.norm(each - exact) / distance) for name, each in ends.items()}


def time_states(shapes: Shapes, peers: list[str], rounds: int) -> list[object]:
    full = Setup(shapes, "bfloat16", "AdamW")
    compact = replace(full, compact_state=True)
    calls = {"compact": contenders.ours(compact), "full": contenders.ours(full)}
    if not harness.on_gpu():
        calls["floor"] = contenders.bare_loops(compact)
    calls |= {name: contenders.pytorch(full, PEERS[name]) for name in peers}
    timings = harness.time_in_turns(calls, rounds)
    if harness.on_gpu():
        timings["floor"] = harness.Timing([compact.traffic / contenders.copy_bandwidth()] * rounds)
    ours = timings["compact"]
    return [ours, *(timings[n].beside(ours, n == "floor") for n in ["full", "floor", *peers])]


def slowdown_on_subnormals(usual: Setup, rounds: int) -> float:
    setups = {"usual": usual, "tiny": replace(usual, gradient_scale=1e-20)}
    timings = harness.time_in_turns({n: contenders.ours(s) for n, s in setups.items()}, rounds)
    return timings["usual"].speed_over(timings["tiny"])


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=11, threads=2)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["gpt2", "moe-fine"])
    parser.add_argument("--tiny-gradients", nargs="*", choices=WORKLOADS, default=["moe-fine"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--steps", type=int, default=4000, help="for the errors")
    parser.add_argument("--small", action="store_true", help="use a few tiny tensors")
    options = parser.start(arguments)
    shapes = {name: shrunk(each) if options.small else each for name, each in WORKLOADS.items()}

    names = ["compact", "full", "floor", *options.peers]
    table = Table("workload", *names)
    for workload in options.workloads:
        table.row(workload, *time_states(shapes[workload], options.peers, options.rounds))
    if options.steps:
        found = errors(options.steps, options.peers)
        table.row("error", *(f"{found[name]:.1%}" if name in found else None for name in names))
    table = Table("call", "workload", "dtype", "time on gradients of 1e-20, over the usual")
    cases = itertools.product(options.tiny_gradients, ["float32", "bfloat16"], [None, "AdamW"])
    for workload, dtype, optimizer in cases:
        ratio = slowdown_on_subnormals(Setup(shapes[workload], dtype, optimizer), options.rounds)
        table.row("step" if optimizer else "clip", workload, dtype, f"{ratio:.2f}")


if __name__ == "__main__":
    main()

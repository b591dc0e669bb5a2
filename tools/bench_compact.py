"""Compact state beside full state, its floor, PyTorch's fused AdamW and torchao's 8-bit one.

It also times gradients whose squares would be subnormal.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
import torch
from torchao.optim import AdamW8bit

import contenders
import paddle_moe as pm
from bench import cell, speedup, take_turns
from contenders import Case
from workloads import WORKLOADS

PEERS = {"pytorch": partial(torch.optim.AdamW, fused=True), "torchao": AdamW8bit}
RATE, SIZE = 1e-5, 4096


def errors(steps: int) -> dict[str, float]:
    """How far the weights end from float64's, over how far those went. Gradients fall tenfold."""
    random = torch.Generator().manual_seed(0)
    start = (0.02 * torch.randn(SIZE, generator=random)).bfloat16()
    as_paddle = lambda each: paddle.to_tensor(each.view(torch.int16).numpy().view(np.uint16))  # noqa: E731
    theirs = {name: torch.nn.Parameter(start.clone()) for name in PEERS}
    theirs["float64"] = torch.nn.Parameter(start.double())
    ours = {
        name: paddle.base.framework.EagerParamBase.from_tensor(as_paddle(start))
        for name in ("ours", "full")
    }
    optimizers: list[Any] = [
        PEERS.get(name, torch.optim.AdamW)([each], lr=RATE, weight_decay=0)
        for name, each in theirs.items()
    ]
    for name, each in ours.items():
        each.stop_gradient = False
        options = {"weight_decay": 0.0, "compact_state": name == "ours"}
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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["gpt2", "moe-fine"])
    parser.add_argument("--tiny-gradients", nargs="*", choices=WORKLOADS, default=["moe-fine"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--steps", type=int, default=4000, help="for the errors")
    options = parser.parse_args(arguments)
    on_gpu = paddle.get_device().startswith("gpu")
    for library in (pm, torch):
        library.set_num_threads(2)

    def race(case: Case, made: dict[str, Any]) -> dict[str, list[float]]:
        limits = [case.elements**0.5 * 0.95 ** (n + 1) for n in range(options.rounds + 2)]
        return take_turns(made, limits, on_gpu)

    names = ["ours", "full", "floor", *options.peers]
    print(f"| workload | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for workload in options.workloads:
        full = Case(WORKLOADS[workload], "bfloat16", True, on_gpu, 2)
        compact = replace(full, is_compact=True)
        made = {"ours": contenders.ours(compact), "full": contenders.ours(full)}
        made["floor"] = contenders.floor(compact)
        made |= {name: contenders.pytorch(full, PEERS[name]) for name in options.peers}
        times = race(full, made)
        print(f"| {workload} | {' | '.join(cell(times, name) for name in names)} |", flush=True)
    if options.steps:
        found = errors(options.steps)
        print(f"| error | {' | '.join(f'{found[n]:.1%}' if n in found else '-' for n in names)} |")
    for workload in options.tiny_gradients:
        for dtype, with_step in ((d, s) for d in ("float32", "bfloat16") for s in (False, True)):
            usual = Case(WORKLOADS[workload], dtype, with_step, on_gpu, 2)
            cases = {"ours": usual, "tiny": replace(usual, gradient_scale=1e-20)}
            ratio = speedup(race(usual, {n: contenders.ours(c) for n, c in cases.items()}), "tiny")
            call = "step" if with_step else "clip"
            print(f"A {dtype} {call} on gradients of 1e-20 takes {ratio:.2f} times as long.")


if __name__ == "__main__":
    main()

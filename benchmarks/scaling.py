"""Shows that time and memory grow linearly, what the host pays a tensor, and that a soak is flat.

Exits with an error if memory is over its limit or grows.
"""

import sys

import numpy as np
import paddle

import harness
import paddle_moe as pm
from harness import Table, bytes_in_use
from paddle_moe.clip.context import Gradients
from paddle_moe.interop.context import clip_context
from paddle_moe.optimizer.update import Update

MIB = 2**20
SIZES = [(10_000, 256), (100_000, 256), (300, 65_536), (300, 655_360)]


def parameters(count: int, size: int) -> list[paddle.Tensor]:
    made = [
        paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([size])) for _ in range(count)
    ]
    for index, parameter in enumerate(made):
        parameter.is_expert = index % 2 == 0
        parameter._copy_gradient_from(paddle.ones([size]))
    return made


def measure(count: int, size: int, rounds: int, table: Table) -> bool:
    weights = parameters(count, size)
    pairs = [(weight, weight.grad) for weight in weights]
    clip, inner = (pm.ClipGradByGlobalNorm(100.0, layout=pm.Layout()) for _ in range(2))

    def clip_lower() -> None:
        clip.clip_norm *= 0.9
        clip(pairs)

    before = bytes_in_use()
    clip_lower()
    extra = bytes_in_use() - before
    optimizer = pm.optimizer.AdamW(parameters=weights, grad_clip=inner)
    optimizer.step()

    update, inputs = Update(optimizer.rule_state), optimizer.inputs()
    context = clip_context()

    # Reading the tensors into tables is all that the host does on a GPU, besides the launches.
    def read_for_step() -> None:
        gradients = Gradients([weights], pm.ops.Source.PARAMETERS)
        update.load(inputs, inputs.groups, gradients)
        inner.grad_norm.load(gradients, context)

    calls = [
        clip_lower,
        optimizer.step,
        lambda: clip.grad_norm.load(Gradients([pairs], pm.ops.Source.PAIRS), context),
    ]
    # Each call is repeated alone, which leaves the tensors' descriptions in the cache.
    timings = [harness.time_alone(call, rounds) for call in [*calls, read_for_step]]
    per_tensor = (f"{each.seconds / count * 1e6:.2f} µs" for each in timings[2:])
    table.row(f"{count:,} x {size:,}", *timings[:2], *per_tensor, f"{extra / MIB:.1f} MiB")
    return extra < max(16 * MIB * max(1, count / 10_000), 0.01 * 4 * count * size)


def soak(steps: int) -> bool:
    weights, random = parameters(50, 1000), np.random.default_rng(0)
    groups = pm.split_params_into_different_groups_for_optimizer(weights)
    clip = pm.ClipGradByGlobalNorm(1.0, layout=pm.Layout())
    optimizer = pm.optimizer.AdamW(parameters=groups, grad_clip=clip)
    sizes = []
    for step in range(1, steps + 1):
        for weight in weights:  # new gradients every step, and not for the same weights
            weight.clear_gradient(False)
            weight.main_grad = paddle.ones([1000]) if random.random() < 0.9 else None
        optimizer.step()
        clip([(weight, weight.main_grad) for weight in weights])
        if step % (steps // 10) == 0:
            sizes.append(bytes_in_use())
    growth = (sizes[-1] - sizes[0]) / MIB
    print(f"\nFrom step {steps // 10:,} to step {steps:,}, memory grew by {growth:.2f} MiB.")
    return growth < 1


def count_and_size(text: str) -> tuple[int, int]:
    count, size = map(harness.positive_int, text.split("x"))
    return count, size


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=21, threads=2, cpu_only=True)
    parser.add_argument("--tensors", nargs="+", type=count_and_size, metavar="COUNTxSIZE")
    parser.add_argument("--steps", type=int, default=10_000, help="of the soak, at least 10")
    options = parser.start(arguments)
    if options.steps < 10:
        parser.error("--steps must be at least 10")
    titles = ["clip", "clip + AdamW", "host, clip", "host, clip + AdamW", "the clip's memory"]
    table = Table("tensors", *titles)
    within = [measure(*each, options.rounds, table) for each in options.tensors or SIZES]
    if not (soak(options.steps) and all(within)):
        sys.exit("Memory is over its limit.")


if __name__ == "__main__":
    main()

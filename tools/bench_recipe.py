"""What recompute, a pipeline and building by parts do to the peak, and what a step costs.

python tools/launch.py 2 tools/bench_recipe.py

A peak is resident memory over what there was before, on the worst rank, with gradients in place.
"""

import argparse
import ctypes
import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import paddle
from paddle.distributed.fleet.utils import recompute

import paddle_moe as pm
from bench_loading import measured
from paddle_moe.comm.collectives import all_gather_json
from paddle_moe.models import CausalLM, CausalLMConfig

Row = tuple[str, str, str, float]
_M_MMAP_THRESHOLD = -3


def config_of(layers: int, hidden: int, experts: int = 8, vocabulary: int = 512) -> CausalLMConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "vocab_size": vocabulary}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return CausalLMConfig(
        "mixtral", num_hidden_layers=layers, num_local_experts=experts, **sizes, **heads
    )


def batches_of(count: int, rows: int, length: int) -> list[dict[str, paddle.Tensor]]:
    paddle.seed(0)
    return [{"input_ids": e, "labels": e} for e in paddle.randint(512, shape=[count, rows, length])]


def worst(value: float) -> float:
    return max(all_gather_json(value, pm.Layout().world))


def peak_of(call: Callable[[], Any]) -> float:
    call()
    return worst(measured(call)[2])


def megabytes(what: str, own: float, other: float) -> Row:
    return what, f"{own / 1e6:,.0f} MB", f"{other / 1e6:,.0f} MB", own / other


def recomputing(hidden: int) -> list[Row]:
    model = CausalLM(config_of(12, hidden // 4), layout=pm.Layout())
    step = partial(model.forward_backward, batches_of(1, 8, hidden // 4), aux_loss_coef=0.01)
    plain, model.recompute = peak_of(step), True
    rows = [megabytes("Peak of 12 layers with `recompute=True`, and without", peak_of(step), plain)]
    model.recompute = False
    for block in model.layers:
        block.forward = partial(recompute, block.forward, use_reentrant=False)
    return [*rows, megabytes("The same under Paddle's `use_reentrant=False`", peak_of(step), plain)]


def pipelining(hidden: int) -> list[Row]:
    model = CausalLM(config_of(4, hidden // 4), layout=pm.Layout(pp=2))
    steps = (partial(model.forward_backward, batches_of(n, 4, hidden // 4)) for n in (16, 4))
    return [
        megabytes("Peak of a stage of two with 16 micro-batches, and with 4", *map(peak_of, steps))
    ]


def building(hidden: int) -> list[Row]:
    rows = []
    for axis in ("tp", "ep", "pp"):
        config, layout = config_of(4, hidden, vocabulary=8 * hidden), pm.Layout(**{axis: 2})
        model, _, peak = measured(partial(CausalLM, config, layout=layout))
        sizes = [math.prod(each.shape) * each.element_size() for each in model.parameters()]
        what = f"Peak while building at `{axis}=2`, and 1.3 shares plus the largest tensor"
        rows.append(megabytes(what, worst(peak), worst(1.3 * sum(sizes) + max(sizes))))
    return rows


def timing(hidden: int, rounds: int) -> Row:
    layout = pm.Layout()
    model, batches = CausalLM(config_of(4, hidden), layout=layout), batches_of(4, 2, 64)
    optimizer = pm.optimizer.DistributedOptimizer(pm.optimizer.SGD(0.0, model.parameters()), layout)

    def by_hand() -> None:
        counts = paddle.stack([(e["labels"][:, 1:] >= 0).astype("float32").sum() for e in batches])
        paddle.distributed.all_reduce(counts)
        for batch, share in zip(batches, counts / counts.sum(), strict=True):
            output = model(**batch, return_logits=False)
            (output.loss * share + 0.01 * output.aux_loss / len(batches)).backward()

    ours = partial(model.forward_backward, batches, optimizer=optimizer, aux_loss_coef=0.01)
    seconds: dict[Callable[[], Any], list[float]] = {ours: [], by_hand: []}
    for number in range(rounds + 1):
        for call in list(seconds)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            call()
            seconds[call].append(worst(time.perf_counter() - start))
            optimizer.clear_grad()
    own, other = (each[1:] for each in seconds.values())
    cells = (f"{median(each) * 1e3:.0f} ms" for each in (own, other))
    ratio = median(a / b for a, b in zip(own, other, strict=True))
    return (
        f"`forward_backward` at width {hidden}, and the loop by hand",
        next(cells),
        next(cells),
        ratio,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args(arguments)
    times = [timing(options.hidden // each, options.rounds) for each in (4, 16)]
    # From here on, freed tensors go back to the system, so that a peak is of what is alive.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    rows = [row for each in (recomputing, pipelining, building) for row in each(options.hidden)]
    if paddle.distributed.get_rank() == 0:
        print(f"| What | First | Second | Ratio |\n{'|---' * 4}|")
        for what, own, other, ratio in rows + times:
            print(f"| {what} | {own} | {other} | {ratio:.2f} |")


if __name__ == "__main__":
    paddle.set_device("cpu")
    main()

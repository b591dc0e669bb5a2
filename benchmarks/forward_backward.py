"""Measures peak memory under activation recomputation, in a pipeline and while a model is built.

python tools/launch.py 2 benchmarks/forward_backward.py

A peak is resident memory over what there was before, on the worst rank, with gradients in place.
It also times `forward_backward` beside the same gradient accumulation written by hand.
"""

import ctypes
import math
from functools import partial

import paddle
from paddle.distributed.fleet.utils import recompute

import harness
import paddle_moe as pm
from harness import Call, Prepared, Table, megabytes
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


def peak_of(call: Call) -> float:
    return harness.peak_memory(call, warm_up=True).over_start


def memory_row(what: str, own: float, other: float) -> Row:
    return what, megabytes(own), megabytes(other), own / other


def recomputing(hidden: int) -> list[Row]:
    model = CausalLM(config_of(12, hidden // 4), layout=pm.Layout())
    step = partial(model.forward_backward, batches_of(1, 8, hidden // 4), aux_loss_coef=0.01)
    plain, model.recompute = peak_of(step), True
    rows = [
        memory_row("Peak of 12 layers with `recompute=True`, and without", peak_of(step), plain)
    ]
    model.recompute = False
    for block in model.layers:
        block.forward = partial(recompute, block.forward, use_reentrant=False)
    return [
        *rows,
        memory_row("The same under Paddle's `use_reentrant=False`", peak_of(step), plain),
    ]


def pipelining(hidden: int) -> list[Row]:
    model = CausalLM(config_of(4, hidden // 4), layout=pm.Layout(pp=2))
    steps = (partial(model.forward_backward, batches_of(n, 4, hidden // 4)) for n in (16, 4))
    return [
        memory_row("Peak of a stage of two with 16 micro-batches, and with 4", *map(peak_of, steps))
    ]


def building(hidden: int) -> list[Row]:
    rows = []
    for axis in ("tp", "ep", "pp"):
        config, layout = config_of(4, hidden, vocabulary=8 * hidden), pm.Layout(**{axis: 2})
        model, _, peak, _ = harness.peak_memory(partial(CausalLM, config, layout=layout))
        sizes = [math.prod(each.shape) * each.element_size() for each in model.parameters()]
        what = f"Peak while building at `{axis}=2`, and 1.3 shares plus the largest tensor"
        rows.append(memory_row(what, peak, harness.worst_rank(1.3 * sum(sizes) + max(sizes))))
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

    def with_cleared_gradients(call: Call) -> Call:
        optimizer.clear_grad()
        return call

    calls = {"ours": ours, "by hand": by_hand}
    contenders = {name: Prepared(partial(with_cleared_gradients, c)) for name, c in calls.items()}
    own, other = harness.time_in_turns(contenders, rounds, warm_up=1).values()
    what = f"`forward_backward` at width {hidden}, and the loop by hand"
    return what, str(own), str(other), other.speed_over(own)


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=31, cpu_only=True)
    parser.add_argument("--hidden", type=int, default=1024)
    options = parser.start(arguments)
    times = [timing(options.hidden // each, options.rounds) for each in (4, 16)]
    # From here on, freed tensors go back to the system, so that a peak is of what is alive.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    rows = [row for each in (recomputing, pipelining, building) for row in each(options.hidden)]
    table = Table("What", "First", "Second", "Ratio")
    for what, own, other, ratio in rows + times:
        table.row(what, own, other, f"{ratio:.2f}")


if __name__ == "__main__":
    main()

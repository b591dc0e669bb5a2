"""Times forward and backward of an MoE layer, beside a dense MLP of the same work and transformers.

Contenders take turns, each on the same number of threads. A ratio is the median of the rounds'.
"""

import argparse
import os
import time
from collections.abc import Callable
from statistics import median

import paddle
from paddle import nn

import paddle_moe as pm
from bench_checkpoint import seconds_and_bytes
from paddle_moe.moe.activations import activate

HIDDEN, INNER, EXPERTS, TOP_K = 512, 256, 64, 8
Pass = Callable[[], None]


def passes_of(layer: nn.Layer, rows: int) -> Pass:
    x, gradient = paddle.randn([rows, HIDDEN]), paddle.randn([rows, HIDDEN])
    x.stop_gradient = False

    def run() -> None:
        layer(x).backward(gradient)
        for each in (x, *layer.parameters()):
            each.clear_gradient(False)
        if x.place.is_gpu_place():
            paddle.device.synchronize()

    return run


def ours(tokens: int, experts: int = EXPERTS, bias: bool = False) -> Pass:
    layer = pm.MoELayer(HIDDEN, INNER, experts, TOP_K, gated=True, activation="silu", bias=bias)
    return passes_of(layer, tokens)


class Dense(nn.Layer):
    """With one matmul for gate and up, and Paddle's fused activation."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(HIDDEN, 2 * INNER, bias_attr=False)
        self.down = nn.Linear(INNER, HIDDEN, bias_attr=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(activate(self.up(x), "silu", gated=True))


def transformers_block(tokens: int, implementation: str, threads: int) -> Pass:
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    torch.set_num_threads(threads)
    device = "cpu" if paddle.get_device() == "cpu" else "cuda"
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS}
    config = qwen.Qwen3MoeConfig(**sizes, num_experts_per_tok=TOP_K, norm_topk_prob=True)
    config._experts_implementation = implementation
    block = qwen.Qwen3MoeSparseMoeBlock(config).to(device)
    for each in block.parameters():
        torch.nn.init.normal_(each, std=0.02)
    x, gradient = torch.randn(2, 1, tokens, HIDDEN, device=device)
    x.requires_grad_()

    def run() -> None:
        block(x).backward(gradient)
        block.zero_grad()
        x.grad = None
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def compare(contenders: dict[str, Pass], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):  # the first warms up
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    print(f"| contender | time | our speed over theirs |\n{'|---' * 3}|")
    for name, own in times.items():
        ratio = median(a / b for a, b in zip(own[1:], times["MoELayer"][1:], strict=True))
        print(f"| {name} | {median(own[1:]) * 1e3:,.0f} ms | {ratio:.2f}x |")


def show_memory(tokens: int) -> None:
    """What more tokens add to the peak, which leaves out the weights' gradients."""
    print(f"\n| experts | peak bytes for each further token |\n{'|---' * 2}|")
    for experts in (16, 64, 256):
        few, many = (seconds_and_bytes(ours(n, experts))[1] for n in (tokens, 3 * tokens))
        print(f"| {experts} | {(many - few) / (2 * tokens):,.0f} |")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--bias", action="store_true", help="time our layer with biases")
    parser.add_argument("--no-memory", action="store_true", help="which is measured on the CPU")
    parser.add_argument(
        "--transformers",
        nargs="*",
        default=["grouped_mm", "eager"],
        help="its implementations of experts to time",
    )
    options = parser.parse_args(arguments)
    threads = int(os.environ["OMP_NUM_THREADS"])  # which Paddle has set to 1 if it was unset
    contenders = {"MoELayer": ours(options.tokens, bias=options.bias)}
    contenders["dense gated MLP"] = passes_of(Dense(), options.tokens * TOP_K)
    for each in options.transformers:
        contenders[f"transformers, {each}"] = transformers_block(options.tokens, each, threads)
    compare(contenders, options.rounds)
    if paddle.get_device() == "cpu" and not options.no_memory:
        show_memory(options.tokens)


if __name__ == "__main__":
    main()

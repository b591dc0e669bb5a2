"""Times forward and backward of an MoE layer, beside a dense MLP of the same work and transformers.

All contenders have the same number of threads.
"""

import os

import paddle
from paddle import nn

import harness
import paddle_moe as pm
from harness import Call, Table
from paddle_moe.moe.mlp import activate

HIDDEN, INNER, EXPERTS, TOP_K = 512, 256, 64, 8


def passes_of(layer: nn.Layer, rows: int) -> Call:
    x, gradient = paddle.randn([rows, HIDDEN]), paddle.randn([rows, HIDDEN])
    x.stop_gradient = False

    def run() -> None:
        layer(x).backward(gradient)
        for each in (x, *layer.parameters()):
            each.clear_gradient(False)

    return run


def ours(tokens: int, experts: int = EXPERTS, bias: bool = False) -> Call:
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


def transformers_block(tokens: int, implementation: str, threads: int) -> Call:
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    torch.set_num_threads(threads)
    device = "cuda" if harness.on_gpu() else "cpu"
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

    return run


def report_memory(tokens: int) -> None:
    """Shows what more tokens add to the peak, which leaves out the weights' gradients."""
    table = Table("experts", "peak bytes for each further token")
    for experts in (16, 64, 256):
        few, many = (
            harness.peak_memory(ours(count, experts), warm_up=True).temporary
            for count in (tokens, 3 * tokens)
        )
        table.row(experts, f"{(many - few) / (2 * tokens):,.0f}")


def main(arguments: list[str] | None = None) -> None:
    parser = harness.Parser(__doc__, rounds=15)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--bias", action="store_true", help="time our layer with biases")
    parser.add_argument("--no-memory", action="store_true", help="which is measured on the CPU")
    parser.add_argument(
        "--transformers",
        nargs="*",
        default=["grouped_mm", "eager"],
        help="its implementations of experts to time",
    )
    options = parser.start(arguments)
    # Paddle has set the variable to 1 if it was unset.
    threads = options.threads or int(os.environ["OMP_NUM_THREADS"])
    contenders = {"MoELayer": ours(options.tokens, bias=options.bias)}
    contenders["dense gated MLP"] = passes_of(Dense(), options.tokens * TOP_K)
    for each in options.transformers:
        contenders[f"transformers, {each}"] = transformers_block(options.tokens, each, threads)
    timings = harness.time_in_turns(contenders, options.rounds, warm_up=1)
    table = Table("contender", "time", "our speed over theirs")
    for name, timing in timings.items():
        table.row(name, timing, f"{timings['MoELayer'].speed_over(timing):.2f}x")
    if not harness.on_gpu() and not options.no_memory:
        report_memory(options.tokens)


if __name__ == "__main__":
    main()

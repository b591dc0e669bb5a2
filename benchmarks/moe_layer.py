"""Times forward and backward of an MoE layer, beside a dense MLP of the same work and transformers.

All contenders have the same number of threads. With --shapes it times the SwiGLU experts alone, on
one routing: beside their fallback, torch._grouped_mm, Liger if it is installed, and a dense MLP.
That is in bf16 on a GPU. The CPU has no Triton kernels, and takes float32.
"""

import importlib.util
import os
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle
from paddle import nn

import harness
import paddle_moe as pm
from harness import Call, Table
from paddle_moe.kernels import launch
from paddle_moe.moe.experts import Experts
from paddle_moe.moe.mlp import activate

HIDDEN, INNER, EXPERTS, TOP_K = 512, 256, 64, 8


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int
    crowded: float = 0.0  # the share of the tokens that are sure to choose the first expert


SHAPES = {
    "qwen3": Shape(8192, 2048, 768, 128, 8),
    "qwen3-32k": Shape(32768, 2048, 768, 128, 8),
    "qwen3-64": Shape(64, 2048, 768, 128, 8),
    "qwen3-ep8": Shape(65536, 2048, 768, 16, 1),
    "crowded": Shape(65536, 2048, 768, 16, 1, crowded=0.9),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "untuned": Shape(5000, 2880, 1416, 24, 3),
    "tiny": Shape(12, 16, 8, 4, 2, crowded=0.5),
}


def passes_of(layer: nn.Layer, rows: int, *routing: paddle.Tensor, hidden: int = HIDDEN) -> Call:
    x, gradient = (paddle.randn([rows, hidden]).astype(layer.parameters()[0].dtype) for _ in "xg")
    x.stop_gradient = False

    def run() -> None:
        layer(x, *routing).backward(gradient)
        for each in (x, *routing[:1], *layer.parameters()):
            each.clear_gradient(False)

    return run


def ours(tokens: int, experts: int = EXPERTS, bias: bool = False) -> Call:
    layer = pm.MoELayer(HIDDEN, INNER, experts, TOP_K, gated=True, activation="silu", bias=bias)
    return passes_of(layer, tokens)


class Dense(nn.Layer):
    """With one matmul for gate and up, and Paddle's fused activation."""

    def __init__(self, hidden: int = HIDDEN, inner: int = INNER) -> None:
        super().__init__()
        self.up = nn.Linear(hidden, 2 * inner, bias_attr=False)
        self.down = nn.Linear(inner, hidden, bias_attr=False)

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


def grouped_mm(x: Any, w1: Any, w2: Any, chosen: Any, weights: Any) -> Any:
    """Takes PyTorch's tensors, with the stacks as `[experts, out, in]`, as Liger does."""
    import torch

    experts, order = chosen.flatten().sort(stable=True)
    bounds = torch.arange(len(w1), dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, bounds, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // chosen.shape[1]], w1.mT, ends).chunk(2, 1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, ends)
    return (weights[:, None] @ results[order.argsort()].view(*chosen.shape, -1)).squeeze(1)


def torch_peers(shape: Shape, choices: Any, dtype: str) -> dict[str, Call]:
    import torch

    (tokens, hidden, inner, experts, top_k, _), peers = shape, {"torch._grouped_mm": grouped_mm}
    if harness.on_gpu() and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        peers["Liger"] = LigerFusedMoEFunction.apply
    options = {"device": "cuda" if harness.on_gpu() else "cpu", "dtype": getattr(torch, dtype)}
    x, gradient = (torch.randn(tokens, hidden, **options) for _ in "xg")
    w1 = 0.02 * torch.randn(experts, 2 * inner, hidden, **options)
    w2 = 0.02 * torch.randn(experts, hidden, inner, **options)
    weights = torch.full((tokens, top_k), 1 / top_k, **options)
    chosen = torch.tensor(choices, dtype=torch.int32, device=x.device)
    leaves = [each.requires_grad_() for each in (x, w1, w2, weights)]
    return {
        name: lambda f=f: torch.autograd.grad(f(x, w1, w2, chosen, weights), leaves, gradient)
        for name, f in peers.items()
    }


def report_experts(name: str, rounds: int, table: Table) -> None:
    shape, random = SHAPES[name], np.random.default_rng(0)
    tokens, hidden, inner, experts, top_k, crowded = shape
    scores = random.random((tokens, experts))
    scores[:, 0] -= random.random(tokens) < crowded
    choices, dtype = (
        scores.argsort()[:, :top_k].copy(),
        "bfloat16" if harness.on_gpu() else "float32",
    )
    weights = paddle.full([tokens, top_k], 1 / top_k, dtype)
    weights.stop_gradient = False
    layer = Experts(experts, hidden, inner, True, "silu", False).to(dtype=dtype)
    own = passes_of(layer, tokens, weights, paddle.to_tensor(choices), hidden=hidden)
    turned_off = mock.patch.object(launch, "obstacle", lambda _: "the fallback is being timed")
    contenders = {"ours": own, "our fallback": turned_off(own)}
    if importlib.util.find_spec("torch"):
        contenders |= torch_peers(shape, choices, dtype)
    dense = Dense(hidden, inner).to(dtype=dtype)
    contenders["dense gated MLP"] = passes_of(dense, tokens * top_k, hidden=hidden)
    timings, work = harness.time_in_turns(contenders, rounds), 18 * tokens * top_k * hidden * inner
    for contender, timing in timings.items():
        speed = f"{work / timing.seconds / 1e12:.3g}"
        table.row(name, contender, timing.beside(timings["ours"]), speed)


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
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, help="all of them, if none is named")
    options = parser.start(arguments)
    if options.shapes is not None:
        table = Table("shape", "contender", "time (our speed over theirs)", "TFLOP/s")
        for name in options.shapes or SHAPES:
            report_experts(name, options.rounds, table)
            harness.release_memory()
        return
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

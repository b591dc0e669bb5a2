"""The gradient shapes that tests and benchmarks share."""

Shapes = list[tuple[int, ...]]


def _gpt2(layers: int, hidden: int) -> Shapes:
    norm: Shapes = [(hidden,), (hidden,)]
    linears = [(hidden, 3 * hidden), (hidden, hidden), (hidden, 4 * hidden), (4 * hidden, hidden)]
    block = norm * 2 + [shape for weight in linears for shape in (weight, weight[1:])]
    return [(50257, hidden), (1024, hidden), *block * layers, *norm]


def _one_of_eight_expert_ranks() -> Shapes:
    """Of Qwen3-30B-A3B."""
    attention = [(2048, 4096), (2048, 512), (2048, 512), (4096, 2048), (128,), (128,)]
    experts = [(2048, 768), (2048, 768), (768, 2048)] * 16
    block = [*attention, (2048,), (2048,), (2048, 128), *experts]
    return [(151936, 2048), *block * 48, (2048,), (2048, 151936)]


WORKLOADS: dict[str, Shapes] = {
    "gpt2": _gpt2(12, 768),
    "gpt2-xl": _gpt2(48, 1600),
    "moe-ep8": _one_of_eight_expert_ranks(),
    "moe-fine": [(256, 256)] * 3000,
    "tiny": [(256,)] * 10_000,
}
